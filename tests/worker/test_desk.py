"""Which tasks a worker takes."""

import pytest

from gpupool.protocol.events import TaskError
from gpupool.worker.model import BATCHES_ADMITTED
from tests.server.rig import MODEL, stalled, task, until
from tests.worker.lender import lender


async def test_a_seat_limit_holds_and_a_batch_line_gives_up_its_seat(tmp_path, caplog):
    async with lender(tmp_path, load_control={"max_concurrent_jobs": 2, "cooldown_seconds": 999}) as it:
        await it.load()
        assert "max_concurrent_jobs is 2, which holds batching back" in caplog.text
        assert it.worker.status().lending.seats == 2
        older, newer = await it.begin(lane="batch"), await it.begin(lane="batch")
        assert it.refusal(stalled(), lane="batch").code == "overloaded"
        await it.begin()
        assert (older.end, newer.end) == (None, "interrupted")
        await it.begin(lane="job")
        assert it.refusal(stalled()).code == "overloaded"


async def test_batch_lines_leave_the_room_of_live_tasks(tmp_path):
    async with lender(tmp_path) as it:
        await it.load(max_batch=1)
        for lane in ("batch", "live"):
            seated = [it.submit(stalled(), lane=lane) for _ in range(BATCHES_ADMITTED)]
            assert it.refusal(stalled(), lane=lane).code == "overloaded"
        it.cancel(seated[0])
        assert await it.submit(task(tokens=1)).ended() == "done"


@pytest.mark.parametrize(
    ("key", "value", "wait"),
    [("cooldown_seconds", 999, 999), ("max_jobs_per_hour", 1, 3600), ("acceptance_rate", 0.5, None)],
)
async def test_each_limit_declines_by_name(tmp_path, key, value, wait):
    async with lender(tmp_path, load_control={key: value}) as it:
        await it.load()
        assert await it.submit(task(tokens=1)).ended() == "done"
        refusal = it.refusal(task(tokens=1))
        assert (refusal.code, refusal.retry_after) == ("declined", pytest.approx(wait, abs=90))
        assert key in refusal.message


async def test_a_lone_task_has_the_engine_to_itself(tmp_path):
    async with lender(tmp_path) as it:
        await it.load()
        first = await it.begin()
        answers = [it.submit(task(tokens=20), alone=alone) for alone in (True, False, False, True)]
        it.cancel(first)
        assert [await answer.ended() for answer in answers] == ["done"] * 4
        assert not it.journal("crowded")


async def test_a_new_attempt_replaces_the_old_one_and_goes_on_from_its_tokens(tmp_path):
    async with lender(tmp_path) as it:
        await it.load()
        old = await it.begin()
        new = it.submit(task(tokens=4), id=old.task.id, attempt=1, generated={0: (0, 1)})
        it.cancel(old)
        assert (await new.ended(), new.tokens, old.end) == ("done", [2, 3], "interrupted")
        await until(lambda: not it.desk.running)


async def test_a_model_is_found_by_any_of_its_names(tmp_path):
    async with lender(tmp_path) as it:
        it.add(alias="Chat")
        assert await it.desk.wait_for("cHAT") == await it.desk.wait_for(MODEL.upper()) == "Chat"
        with pytest.raises(TaskError, match=r"no model called 'other'\. It has: Chat"):
            await it.desk.wait_for("other")
