"""When an engine counts as stuck."""

from gpupool.protocol.timing import Timing
from gpupool.worker.watchdog import Watchdog

TIMING = Timing(beat=1, stuck=2, stuck_per_token=0.5)


def test_the_deadline_grows_with_the_work_and_outlasts_its_cancelling():
    watchdog = Watchdog(TIMING)
    assert not any(watchdog.beat([0, 10]) for _ in range(5))
    assert [watchdog.beat([0]) for _ in range(3)] == [False, False, True]


def test_time_without_work_does_not_count():
    watchdog = Watchdog(TIMING)
    assert not any(watchdog.beat(lengths) for lengths in ([0], [0], [], [], [], [0], [0]))
