"""Finding, downloading and identifying a model's files."""

from gpupool.hub.fetch import fetch_model
from gpupool.hub.identity import weights_id

__all__ = ["fetch_model", "weights_id"]
