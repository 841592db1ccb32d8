"""API keys: who may call the server, within which limits, and what each has used."""

from gpupool.server.keys.meter import Meter
from gpupool.server.keys.registry import Keys
from gpupool.server.keys.routes import key_routes

__all__ = ["Keys", "Meter", "key_routes"]
