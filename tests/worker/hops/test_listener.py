"""When a worker listens for peers."""

from msgspec.structs import replace

from gpupool.host.sockets import listen
from gpupool.protocol.assignments import Assignment
from gpupool.protocol.rings import BlockRange
from tests.server.rig import until
from tests.worker.lender import pool_lender


async def test_the_owners_port_stays_open_when_other_layers_take_the_place_of_those_it_held(tmp_path):
    with listen("127.0.0.1", 0) as probe:
        port = probe.getsockname()[1]
    stage = Assignment("split", layers=BlockRange(9, 30), bytes=2**30, loaded=True)
    async with pool_lender(tmp_path, peer={"port": port}) as it:
        for assignment in (stage, replace(stage, layers=BlockRange(12, 30))):
            await it.assign(assignment)
            await until(lambda: it.states == {"split": "ready"})
            assert (it.status.models[0].layers, it.status.peer.port) == (assignment.layers, port)
