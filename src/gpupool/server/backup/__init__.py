"""Backing up a pool, restoring it, and moving it between databases: all through one kind of file."""

from gpupool.server.backup.archive import Manifest
from gpupool.server.backup.restoring import copy_database, restore
from gpupool.server.backup.taking import back_up

__all__ = ["Manifest", "back_up", "copy_database", "restore"]
