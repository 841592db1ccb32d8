"""Whether a history keeps the promises. Pure functions, which know nothing of the pool's code."""

from collections import Counter
from typing import NamedTuple

_EARLY = 0.9  # of a deadline: the client's clock for it starts later than the server's
_DEADLY = 3  # workers that may die under a job before it is failed


class Breach(NamedTuple):
    promise: str
    detail: str


def check(history):
    """Every breach. None means that the run has passed."""
    found = [Breach("breakdown", each) for each in history.breakdowns]
    for number, stream in enumerate(history.streams):
        where = f"stream {number} ({stream.model}, {stream.replica}, {stream.began:.1f}-{stream.ended:.1f} s)"
        found += [Breach(promise, f"{where}: {what}") for promise, what in _of_stream(history, stream)]
    for job in history.jobs:
        found += [Breach(promise, f"{job.id}: {what}") for promise, what in _of_job(history, job)]
    for each in history.rebuffs:
        if each.status != 503 or not _was_away(history, "postgres", each.replica, each.began, each.ended):
            found.append(
                Breach("job refused", f"{each.replica} answered {each.status} at {each.ended:.1f} s")
            )
    for census in history.censuses:
        leaks = {"page leak": census.pages, "task leak": census.tasks, "process leak": census.processes}
        for promise, left in (leaks | {"job doubled": census.jobs}).items():
            if left:
                found.append(Breach(promise, f"at {census.at:.1f} s: {left}"))
    if not history.faults or 2 * len(hits(history)) < len(history.faults):
        found.append(
            Breach("too gentle", f"{len(hits(history))} of {len(history.faults)} faults hit running work")
        )
    return found


def excuse(history, stream):
    """Why the stream was allowed to fail, if it was."""
    began, ended = stream.began, stream.ended
    deaths = _faults(history, began, ended, part="replica", action="kill", target=stream.replica)
    if stream.ending == "broken":
        return "its replica died" if deaths else None
    if stream.ending not in ("error", "refused") or stream.status not in (200, 503):
        return None
    if _was_away(history, "nats", stream.replica, began, ended):
        return "NATS was away"
    if stream.ending == "error":
        since = ended - _EARLY * history.deadline
        waited = stream.heard <= since and not any(_served(history, stream.model, since, ended))
        return "no worker came by its deadline" if waited else None
    if _faults(history, began - history.grace, ended, part="replica", action="kill", target=stream.replica):
        return "its replica had only just started"
    return None if all(_served(history, stream.model, began, ended)) else "its model's workers were away"


def hits(history):
    """The faults that struck something on which a client's work was running.

    For PostgreSQL that is any job that had not ended. A stream's route is known only until a fault first
    touches it, so later hits on it are not counted.
    """
    moved, found = set(), []
    for fault in sorted(history.faults, key=lambda each: each.start):
        flowing = {
            number: stream
            for number, stream in enumerate(history.streams)
            if stream.route and stream.began < fault.start < stream.ended
        }
        touched = {number for number, stream in flowing.items() if set(stream.route) & set(fault.away)}
        if fault.part in ("postgres", "postgres link"):
            hit = any(job.accepted < fault.start < (job.ended or float("inf")) for job in history.jobs)
        else:
            hit = touched - moved or any(stream.replica == fault.target for stream in flowing.values())
        moved |= touched
        if hit:
            found.append(fault)
    return found


def summary(history):
    streams, struck = history.streams, hits(history)
    lines = [f"Seed {history.seed}: {len(history.faults)} faults, of which {len(struck)} hit running work"]
    counts = [Counter((each.part, each.action) for each in faults) for faults in (history.faults, struck)]
    lines += [f"  {' '.join(kind):<22}{counts[0][kind]:4}{counts[1][kind]:4}" for kind in sorted(counts[0])]
    tokens, recovered = (
        sum(len(each.answer.tokens) for each in streams),
        sum(bool(each.recoveries) for each in streams),
    )
    lines.append(f"{len(streams)} streams, {tokens} tokens. {recovered} finished after a recovery")
    endings = Counter((each.ending, excuse(history, each) or "") for each in streams)
    lines += [f"  {count:5} {ending:<8}{why}" for (ending, why), count in sorted(endings.items())]
    fates = Counter(job.sightings[-1].error or job.sightings[-1].status for job in history.jobs)
    lines.append(f"{len(history.jobs)} jobs: {', '.join(f'{count} {fate}' for fate, count in fates.items())}")
    lines.append(f"{len(history.censuses)} counts of pages, tasks and processes")
    return "\n".join(lines)


def _of_stream(history, stream):
    got, expected = stream.answer, history.expected[stream.question]
    if got.tokens != expected.tokens[: len(got.tokens)] or not expected.text.startswith(got.text):
        pairs = enumerate(zip(got.tokens, [*expected.tokens, None], strict=False))
        at = next((at for at, (ours, theirs) in pairs if ours != theirs), None)
        yield "wrong token", "its text differs" if at is None else f"token {at} is {got.tokens[at]!r}"
    elif got.finish or stream.ending == "done":
        if (got.tokens, got.text, got.finish) != (expected.tokens, expected.text, expected.finish):
            yield (
                "false stop",
                f"it ended in {got.finish} at {len(got.tokens)} of {len(expected.tokens)} tokens",
            )
        elif stream.ending == "done" and got.counted != expected.counted:
            yield "wrong usage", f"it counts {got.counted} tokens, not {expected.counted}"
    if stream.ending not in ("done", "left") and not excuse(history, stream):
        promise = {"hung": "stream hung", "refused": "stream refused"}.get(stream.ending, "stream failed")
        yield promise, stream.message or stream.ending


def _of_job(history, job):
    seen, expected = job.sightings, history.expected[job.question]
    if any(each.status == "missing" for each in seen) or not any(each.final for each in seen):
        yield "job lost", f"it was {', then '.join(each.status for each in seen)}"
    elif any(each.final for each in seen[:-1]):
        yield "two results", f"after its end it changed: {seen}"
    elif got := seen[-1].answer:
        if (got.text, got.finish, got.counted) != (expected.text, expected.finish, expected.counted):
            yield "wrong result", f"{got.text!r}, not {expected.text!r}"
    else:
        kills = _faults(history, job.accepted, job.ended, action="kill")
        deaths = sum(each.part in ("worker", "stage") for each in kills)
        if seen[-1].error != "workers_vanished" or deaths < _DEADLY:
            yield "job failed", f"{seen[-1].error}, after {deaths} workers died"


def _faults(history, since, until, **traits):
    return [
        fault
        for fault in history.faults
        if fault.start <= until and since <= fault.end
        if all(getattr(fault, name) == value for name, value in traits.items())
    ]


def _was_away(history, service, replica, since, until):
    """As that replica saw it."""
    window = history, since - history.grace, until
    return bool(_faults(*window, part=service) or _faults(*window, part=f"{service} link", target=replica))


def _served(history, model, since, until):
    """Whether enough of its workers were untouched, at each moment in that time when this could change."""
    faults = _faults(history, since - history.grace, until)
    spans = [(each.start, each.end + history.grace, each.away) for each in faults]
    moments = [since, *(moment for span in spans for moment in span[:2] if since < moment <= until)]
    for moment in moments:
        away = {name for start, end, names in spans if start <= moment < end for name in names}
        yield len(set(history.models[model].workers) - away) >= history.models[model].needed
