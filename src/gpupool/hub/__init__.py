"""Finding, downloading and identifying a model's files."""

from gpupool.hub.fetch import fetch_model, inspect_model
from gpupool.hub.identity import span_digest, weights_id
from gpupool.hub.outlines import outline_folder
from gpupool.hub.served import Served, SharedFile, share_folder
from gpupool.hub.transfer import watch_downloads

__all__ = [
    "Served",
    "SharedFile",
    "fetch_model",
    "inspect_model",
    "outline_folder",
    "share_folder",
    "span_digest",
    "watch_downloads",
    "weights_id",
]
