"""One replica leads at a time, whichever of them loses the database or the bus."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager

from gpupool.protocol.timing import Timing
from gpupool.server.bus import LocalBus
from gpupool.server.models.election import Election
from gpupool.server.store.database import open_database
from tests.server.rig import LossyBus, until
from tests.transport.relay import relay_to


class Bus(LossyBus):
    connected = True


@asynccontextmanager
async def standing(*urls, silence=60):
    """An election for each URL, with its bus. The first leads."""
    async with AsyncExitStack() as stack:
        shared, parties = LocalBus(), []
        for url in urls:
            db, bus = await stack.enter_async_context(open_database(url)), Bus(shared)
            parties.append((election := Election(db, bus, Timing(0.05, silence)), bus))
            await stack.enter_async_context(election.running())
        assert [bool(election.tenure()) for election, _ in parties] == [True, False]
        yield parties


async def test_the_leader_goes_on_while_the_database_is_away(postgres):
    async with standing(*[postgres.new_database()] * 2) as [(leader, bus), (other, others)]:
        await asyncio.to_thread(postgres.kill)
        spoken = len(bus.published)
        await until(lambda: len(bus.published) > spoken + 5)
        assert (leader.tenure(), other.tenure()) == (1, None)
        await asyncio.to_thread(postgres.start)
        # The leader has a few beats' start, but on a busy machine either may take the lock.
        await until(
            lambda: any(news.term > bus.published[0].term for news in bus.published + others.published)
        )
        await until(lambda: (leader.tenure(), other.tenure()) in ((1, None), (None, 1)))


async def test_a_leader_without_the_bus_gives_the_lock_up(postgres):
    async with standing(*[postgres.new_database()] * 2) as [(leader, bus), (other, _)]:
        bus.connected = False
        assert leader.tenure() is None
        await until(other.tenure)


async def test_a_leader_that_alone_lost_the_database_gives_way_to_the_locks_next_holder(postgres):
    url = postgres.new_database()
    async with relay_to(postgres.port) as relay:
        relayed = url.replace(str(postgres.port), relay.url.rpartition(":")[2], 1)
        async with standing(relayed, url, silence=1.5) as [(leader, _), (other, _)]:
            relay.listener.close()
            relay.cut()
            await until(other.tenure)
            await until(lambda: leader.tenure() is None)
