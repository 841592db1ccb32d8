"""What an earlier release stored still opens."""

import msgspec
from alembic import command
from sqlalchemy import select

from gpupool.protocol.orders import Order
from gpupool.protocol.tasks import GenerateTask, TextPrompt
from gpupool.server.jobs.kinds import unpack
from gpupool.server.jobs.tables import served_models
from gpupool.server.store.database import open_database, sqlite_url


async def test_a_model_that_was_served_before_there_were_types_is_a_language_model(tmp_path, monkeypatch):
    url, upgrade = sqlite_url(tmp_path / "pool.db"), command.upgrade
    with monkeypatch.context() as patch:
        patch.setattr(command, "upgrade", lambda config, _: upgrade(config, "0003"))
        async with open_database(url) as db:
            await db.write(lambda c: c.exec_driver_sql("INSERT INTO served_models VALUES ('a', 'Org/A')"))
    async with open_database(url) as db:
        assert await db.read(lambda c: c.execute(select(served_models)).all()) == [("a", "Org/A", "llm")]


def test_a_job_that_was_stored_as_a_bare_task_loads():
    prompt = {"type": "text", "text": "hi"}
    packed = msgspec.msgpack.encode({"type": "generate", "id": "job_1", "model": "M", "prompts": [prompt]})
    assert unpack(packed) == Order(GenerateTask("job_1", "M", (TextPrompt("hi"),)))
