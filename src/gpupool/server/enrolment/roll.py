"""The roll of workers: inviting them, enrolling them, knowing them again, and revoking them."""

import asyncio
import hashlib
import secrets
import time
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any, NoReturn

from msgspec.structs import replace
from sqlalchemy import Connection, Row, insert, select, update

from gpupool.protocol.enrolment import INVITE_PREFIX, Enrolled, Join, Joined, OpenInvite, Refusal
from gpupool.protocol.events import TaskError
from gpupool.server import audit
from gpupool.server.bus import REVOKED, Bus, BusMessage, Revoked
from gpupool.server.enrolment.tables import invites, workers
from gpupool.server.store.database import Database
from gpupool.server.store.locks import exclusive

_READ_SECONDS = 2.0
_ASK = "Ask the pool's admin to run `gpupool invite`, and run the command that it prints."
_NO_SUCH_INVITE = Refusal("invalid_invite", f"The server at server.url did not make this invite. {_ASK}")
_SPENT = Refusal("invalid_invite", f"This invite has been used, and each joins one machine once. {_ASK}")
_EXPIRED = Refusal("invalid_invite", f"This invite has expired. {_ASK}")
_UNKNOWN = Refusal("unknown_worker", f"The server at server.url does not know this worker's token. {_ASK}")
_REVOKED = Refusal("revoked", f"This worker was revoked, and is no longer in the pool. {_ASK}")


class Enrolment:
    """Its async methods raise `TaskError` if the database cannot be used."""

    def __init__(self, db: Database, bus: Bus) -> None:
        self._db = db
        self._bus = bus
        self._members: dict[str, Enrolled] = {}  # by digest: a copy of the roll, where replicas share it
        self._trusted: dict[str, Enrolled] = {}  # by digest
        self._revocations: defaultdict[str, asyncio.Event] = defaultdict(asyncio.Event)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Keeps in step with the other replicas."""
        async with self._bus.subscribe(REVOKED, self._hear), asyncio.TaskGroup() as group:
            tasks = [group.create_task(self._keep_reading())] if self._db.shared else []
            yield
            for task in tasks:
                task.cancel()

    def trust(self, worker_id: str, guest: bool = False) -> str:
        """A token for a worker in the server's own process. It needs no invite, and is not stored."""
        token = secrets.token_urlsafe(32)
        self._trusted = {digest: each for digest, each in self._trusted.items() if each.id != worker_id}
        self._trusted[_digest(token)] = Enrolled(worker_id, worker_id, "", guest)
        return token

    async def invite(self, guest: bool, expires_at: float) -> tuple[str, str]:
        """The id that its worker will have, and its secret."""
        worker_id, secret = f"w-{secrets.token_hex(6)}", INVITE_PREFIX + secrets.token_urlsafe(32)

        def store(connection: Connection) -> None:
            row = {"id": worker_id, "digest": _digest(secret), "guest": guest, "expires_at": expires_at}
            connection.execute(insert(invites).values(row))
            audit.record(connection, "invite.create", worker_id)

        await self._db.write(store)
        return worker_id, secret

    async def open_invites(self) -> list[OpenInvite]:
        """The first to expire comes first."""
        query = select(invites).where(invites.c.used_at.is_(None), invites.c.expires_at > time.time())
        rows = await self._db.read(lambda connection: connection.execute(query.order_by("expires_at")).all())
        return [OpenInvite(row.id, row.guest, row.expires_at) for row in rows]

    async def check_invite(self, secret: str) -> Refusal | None:
        """Refuses a secret that was never an invite. Only `join` can tell whether it is still good."""
        found = await self._db.read(lambda connection: _invite(connection, secret))
        return None if found else _NO_SUCH_INVITE

    async def check_standing(self, secret: str) -> Refusal | None:
        """Refuses an invite that can join no machine, unless one that it joined is still in the pool."""
        return await self._db.read(lambda connection: _standing(connection, secret))

    async def join(self, secret: str, request: Join) -> Joined | Refusal:
        return await self._db.write(lambda connection: _join(connection, secret, request))

    async def authenticate(self, token: str) -> Enrolled | Refusal:
        digest = _digest(token)
        if digest in self._trusted:
            return self._trusted[digest]
        # So that a worker whose replica is lost can move to this one even while the database is away.
        if (member := self._members.get(digest)) and not self._revocations[member.id].is_set():
            return member
        row = await self._db.read(lambda connection: _holder(connection, digest))
        if row and row.revoked_at is None and self._db.shared:
            self._members[digest] = _enrolled(row)
        if row is None:
            return _UNKNOWN
        return _enrolled(row) if row.revoked_at is None else _REVOKED

    async def workers(self) -> list[Enrolled]:
        """All that may link, in the order in which they joined."""
        query = select(workers).where(workers.c.revoked_at.is_(None)).order_by(workers.c.joined_at)
        rows = await self._db.read(lambda connection: connection.execute(query).all())
        return [*self._trusted.values(), *map(_enrolled, rows)]

    async def rename(self, worker_id: str, name: str, region: str) -> None:
        """Keep what a worker says of itself, to be shown while it is away."""
        labels = {"name": _label(name), "region": _label(region)}
        for digest, worker in self._trusted.items():
            if worker.id == worker_id:
                self._trusted[digest] = replace(worker, **labels)
                return
        statement = update(workers).where(workers.c.id == worker_id).values(labels)
        await self._db.write(lambda connection: connection.execute(statement))

    async def revoke(self, worker_id: str, action: str = "worker.revoke") -> Enrolled:
        """End a worker's membership and its link. Given the id of an unused invite, it withdraws that."""
        if any(worker.id == worker_id for worker in self._trusted.values()):
            raise TaskError("conflict", "That worker is part of `gpupool up`. Run `gpupool server` instead.")
        revoked = await self._db.write(lambda connection: _revoke(connection, _label(worker_id), action))
        self._hear(news := Revoked(revoked.id))
        self._bus.publish(REVOKED, news)
        return revoked

    async def until_revoked(self, worker_id: str) -> None:
        await self._revocations[worker_id].wait()

    def _hear(self, news: BusMessage) -> None:
        assert isinstance(news, Revoked)
        self._revocations[news.id].set()

    async def _keep_reading(self) -> NoReturn:
        """In case the bus dropped a `Revoked`."""
        while True:
            with suppress(TaskError):
                self._members, revoked = await self._db.read(_roll)
                for worker_id in revoked & self._revocations.keys():
                    self._revocations[worker_id].set()
            await asyncio.sleep(_READ_SECONDS)


def _roll(connection: Connection) -> tuple[dict[str, Enrolled], set[str]]:
    """The members by digest, and the ids of the others."""
    rows = connection.execute(select(workers)).all()
    members = {row.digest: _enrolled(row) for row in rows if row.revoked_at is None}
    return members, {row.id for row in rows if row.revoked_at is not None}


def _join(connection: Connection, secret: str, request: Join) -> Joined | Refusal:
    exclusive(connection, "roll")
    invite, digest, now = _invite(connection, secret), _digest(request.token), time.time()
    if invite is None:
        return _NO_SUCH_INVITE
    joined = Joined(invite.id, invite.guest)
    if holder := _holder(connection, digest):  # the same machine again, which may have missed the reply
        if holder.id != invite.id:
            return _SPENT
        return joined if holder.revoked_at is None else _REVOKED
    if invite.used_at is None and invite.expires_at <= now:
        return _EXPIRED
    unused = update(invites).where(invites.c.id == invite.id, invites.c.used_at.is_(None))
    if not connection.execute(unused.values(used_at=now)).rowcount:
        return _SPENT
    row = {"id": invite.id, "digest": digest, "guest": invite.guest, "joined_at": now}
    connection.execute(
        insert(workers).values(**row, name=_label(request.name), region=_label(request.region))
    )
    audit.record(connection, "worker.join", invite.id)
    return joined


def _standing(connection: Connection, secret: str) -> Refusal | None:
    if (invite := _invite(connection, secret)) is None:
        return _NO_SUCH_INVITE
    if worker := connection.execute(select(workers).where(workers.c.id == invite.id)).first():
        return None if worker.revoked_at is None else _REVOKED
    return _EXPIRED if invite.expires_at <= time.time() else None


def _revoke(connection: Connection, worker_id: str, action: str) -> Enrolled:
    exclusive(connection, "roll")
    now = time.time()
    if row := connection.execute(select(workers).where(workers.c.id == worker_id)).first():
        if row.revoked_at is None:
            connection.execute(update(workers).where(workers.c.id == worker_id).values(revoked_at=now))
            audit.record(connection, action, worker_id)
        return _enrolled(row)
    if invite := connection.execute(select(invites).where(invites.c.id == worker_id)).first():
        connection.execute(update(invites).where(invites.c.id == worker_id).values(expires_at=0))
        audit.record(connection, "invite.revoke", worker_id)
        return Enrolled(worker_id, "", "", invite.guest)
    raise TaskError("not_found", "No worker has that id. `gpupool status` lists them.")


def _invite(connection: Connection, secret: str) -> Row[Any] | None:
    return connection.execute(select(invites).where(invites.c.digest == _digest(secret))).first()


def _holder(connection: Connection, digest: str) -> Row[Any] | None:
    return connection.execute(select(workers).where(workers.c.digest == digest)).first()


def _enrolled(row: Row[Any]) -> Enrolled:
    return Enrolled(row.id, row.name, row.region, row.guest)


def _digest(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()


def _label(text: str) -> str:
    """Any database can hold it."""
    return text.replace("\0", "\ufffd")
