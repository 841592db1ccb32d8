"""Direct mode: a worker's own listener, for clients that skip the server."""

from gpupool.worker.direct.listener import serve_direct

__all__ = ["serve_direct"]
