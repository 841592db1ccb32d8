"""`AsyncClient`, which gathers the calls, and `Client`, which runs the same ones to their end."""

from collections.abc import Callable, Coroutine
from functools import wraps
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, Unpack

from gpupool.client.admin import AdminCalls
from gpupool.client.base import Options
from gpupool.client.media import MediaCalls
from gpupool.client.routes import RouteCalls
from gpupool.client.wire import BlockingWire, finish

P = ParamSpec("P")
T = TypeVar("T")


class AsyncClient(MediaCalls, RouteCalls, AdminCalls):
    """A pool's client for asyncio. Use it in `async with`, or `close` it."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class _OverBlockingWires(AsyncClient):
    _wire = BlockingWire


def _blocking(
    call: Callable[Concatenate[AsyncClient, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate["Client", P], T]:
    @wraps(call)
    def method(self: "Client", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return finish(call(self._calls, *args, **kwargs))

    return method


class Client:
    """A pool's client, which threads may share. Use it in `with`, or `close` it."""

    def __init__(
        self, url: str | None = None, api_key: str | None = None, **options: Unpack[Options]
    ) -> None:
        """The arguments are those of `AsyncClient`."""
        self._calls = _OverBlockingWires(url, api_key, **options)
        self.url = self._calls.url

    close = _blocking(AsyncClient.close)
    request = _blocking(AsyncClient.request)

    chat = _blocking(AsyncClient.chat)
    embed = _blocking(AsyncClient.embed)
    rerank = _blocking(AsyncClient.rerank)
    generate_image = _blocking(AsyncClient.generate_image)
    ask_image = _blocking(AsyncClient.ask_image)
    transcribe = _blocking(AsyncClient.transcribe)
    run = _blocking(AsyncClient.run)
    submit = _blocking(AsyncClient.submit)
    get = _blocking(AsyncClient.get)
    wait = _blocking(AsyncClient.wait)
    cancel = _blocking(AsyncClient.cancel)
    jobs = _blocking(AsyncClient.jobs)
    nearest = _blocking(AsyncClient.nearest)
    route = _blocking(AsyncClient.route)

    upload_file = _blocking(AsyncClient.upload_file)
    files = _blocking(AsyncClient.files)
    file_content = _blocking(AsyncClient.file_content)
    delete_file = _blocking(AsyncClient.delete_file)

    submit_batch = _blocking(AsyncClient.submit_batch)
    create_batch = _blocking(AsyncClient.create_batch)
    batches = _blocking(AsyncClient.batches)
    get_batch = _blocking(AsyncClient.get_batch)
    wait_batch = _blocking(AsyncClient.wait_batch)
    batch_results = _blocking(AsyncClient.batch_results)
    retry_batch = _blocking(AsyncClient.retry_batch)
    cancel_batch = _blocking(AsyncClient.cancel_batch)
    delete_batch = _blocking(AsyncClient.delete_batch)

    create_key = _blocking(AsyncClient.create_key)
    keys = _blocking(AsyncClient.keys)
    revoke_key = _blocking(AsyncClient.revoke_key)
    create_invite = _blocking(AsyncClient.create_invite)
    workers = _blocking(AsyncClient.workers)
    queue = _blocking(AsyncClient.queue)
    revoke_worker = _blocking(AsyncClient.revoke_worker)
    add_model = _blocking(AsyncClient.add_model)
    plan_model = _blocking(AsyncClient.plan_model)
    pool_models = _blocking(AsyncClient.pool_models)
    unload_model = _blocking(AsyncClient.unload_model)
    remove_model = _blocking(AsyncClient.remove_model)
    usage = _blocking(AsyncClient.usage)
    audit_log = _blocking(AsyncClient.audit_log)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
