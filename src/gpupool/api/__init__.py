"""The HTTP API, written once over a `TaskService`."""

from gpupool.api.app import create_app

__all__ = ["create_app"]
