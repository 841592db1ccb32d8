"""Dispatch: who gets each task, and how its answer outlives a worker. It reaches workers only by the bus."""

from gpupool.server.dispatch.dispatcher import Dispatcher
from gpupool.server.dispatch.routes import pool_routes
from gpupool.server.dispatch.stream import Stranded, Stream

__all__ = ["Dispatcher", "Stranded", "Stream", "pool_routes"]
