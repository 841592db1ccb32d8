"""The pool's models: which the admin has added, and the reconciler that places them on workers."""

from gpupool.server.models.folders import FolderDoor
from gpupool.server.models.reconciler import Reconciler
from gpupool.server.models.registry import Registry
from gpupool.server.models.routes import model_routes

__all__ = ["FolderDoor", "Reconciler", "Registry", "model_routes"]
