"""When another replica counts as gone."""

from gpupool.server.bus import CENSUS, DEPARTED, Departed, Tasks


async def test_a_replica_gets_a_whole_silence_once_this_ones_bus_is_back(stage):
    departed = []
    async with stage.bus.subscribe(DEPARTED, departed.append):
        stage.bus.publish(CENSUS, Tasks("dispatch.other", (), ()))
        stage.bus.connected = False
        await stage.pass_seconds(stage.timing.silence)
        stage.bus.connected = True
        await stage.pass_seconds(stage.timing.silence)
        assert departed == []
        await stage.pass_seconds(stage.timing.beat)
        assert departed == [Departed("dispatch.other")]
