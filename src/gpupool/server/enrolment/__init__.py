"""Which machines belong to the pool: invites, workers' tokens, and the door that checks them."""

from gpupool.server.enrolment.door import door_routes
from gpupool.server.enrolment.handout import PackageDoor
from gpupool.server.enrolment.roll import Enrolment
from gpupool.server.enrolment.routes import enrolment_routes

__all__ = ["Enrolment", "PackageDoor", "door_routes", "enrolment_routes"]
