"""The bus between replicas. It needs the `scale` extra."""

from gpupool.server.nats.bus import open_nats

__all__ = ["open_nats"]
