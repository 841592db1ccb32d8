"""The web console: its page, its sign-in, and the routes that only it needs."""

from gpupool.server.console.console import Console

__all__ = ["Console"]
