"""Carrying hops between the members of a ring: straight to a peer, or by way of the server."""

from gpupool.worker.hops.exchange import Hops, Place

__all__ = ["Hops", "Place"]
