"""A short fault run on a small pool, and then the same pool with its recovery broken on purpose."""

from tests.faults.checker import check, summary
from tests.faults.cluster import cluster
from tests.faults.schedule import TIMING, Blow, Cast
from tests.faults.storm import storm

CAST = Cast(("r1", "r2"), ("whole",), ("s1", "s2", "s3"))
NOTICED = 1.5 * TIMING["silence"]
ROUNDS = [
    [Blow("stage", "kill", "s2"), Blow("worker link", "cut", "whole")],
    [Blow("replica", "kill", "r1"), Blow("worker", "freeze", "whole", 0.0, NOTICED)],
    [Blow("postgres", "kill", "postgres", 0.0, 0.5), Blow("worker link", "swallow", "s1", 0.0, 1.0)],
    [Blow("nats", "kill", "nats", 0.0, 0.5)],
]
SABOTAGED = [
    [Blow("replica", "kill", name) for name in CAST.replicas] + [Blow("engine", "kill", "whole")],
    [Blow("worker link", "cut", name) for name in ("whole", "s1")],
]


async def test_the_promises_hold_until_recovery_is_broken_on_purpose(tmp_path):
    async with cluster(tmp_path, CAST) as pool, storm(pool, seed=1) as it:
        await it.bout(ROUNDS)
        assert check(it.history) == [], summary(it.history)
        assert any(stream.recoveries for stream in it.history.streams)

        pool.sabotage(["repeat", "forget", "pages"])
        it.clients.patience = 10
        unseen = {"wrong token", "job lost", "page leak"}
        for _ in range(6):  # a blow breaks nothing if no work was under it just then
            await it.bout(SABOTAGED)
            if not (unseen := unseen - {each.promise for each in check(it.history)}):
                break
        assert not unseen
