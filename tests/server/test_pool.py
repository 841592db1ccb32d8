"""The snapshot of the pool."""

from gpupool.protocol.frames import Status
from gpupool.server.bus import Presence
from gpupool.server.pool import Pool

STATUS = Status("name", "here", ())


def test_a_replaced_connection_cannot_speak_for_its_worker():
    pool = Pool(patience=3)
    assert pool.hear(Presence("w", "old", 1.0, STATUS))
    assert pool.hear(new := Presence("w", "new", 2.0, STATUS))
    assert not pool.hear(Presence("w", "old", 1.0, STATUS, online=False))
    assert list(pool.workers) == [new]
    assert (pool.reaches("old"), pool.reaches("new")) == (False, True)


def test_a_worker_expires_only_after_unbroken_silence():
    pool = Pool(patience=2)
    pool.hear(presence := Presence("w", "link", 1.0, STATUS))
    assert [pool.beat(), pool.beat(), pool.hear(presence)] == [False, False, False]
    assert [pool.beat(), pool.beat(), pool.beat(), pool.beat()] == [False, False, True, False]
    assert [worker.online for worker in pool.workers] == [False]
