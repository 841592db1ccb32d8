"""Durable work: an accepted job is never lost, and has exactly one recorded result."""

from gpupool.server.jobs.routes import job_routes
from gpupool.server.jobs.service import Jobs

__all__ = ["Jobs", "job_routes"]
