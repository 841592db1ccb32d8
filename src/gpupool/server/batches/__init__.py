"""OpenAI's Files and Batch APIs. A batch's lines are jobs in the `batch` lane."""

from gpupool.server.batches.routes import batch_routes
from gpupool.server.batches.service import Batches

__all__ = ["Batches", "batch_routes"]
