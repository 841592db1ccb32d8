"""Steers schemathesis's requests: deep into the server, and never out of the test's own folder."""

import zlib

import schemathesis

MODEL = "Org/Model"
_LONGEST_WAIT = 0.2  # seconds. A job may rightly wait for ever, as for a region with no worker


@schemathesis.hook
def before_call(context, case, kwargs):
    body = case.body if isinstance(case.body, dict) else {}
    if case.path.startswith("/api/v1/models"):
        for field in ("model", "draft"):  # either may name a folder
            name = body.get(field)
            if isinstance(name, str) and (name.startswith(("/", "~")) or ".." in name):
                body[field] = "x" + name.replace("..", "x")
    elif isinstance(body.get("model"), str) and _mostly(body):
        body["model"] = MODEL
    elif isinstance(body.get("params"), dict) and _mostly(body):  # the document leaves a job's open
        body |= {"type": "llm", "params": {"messages": [{"role": "user", "content": "hi"}]} | body["params"]}
    if case.path in ("/api/v1/jobs/sync", "/api/v1/jobs/{job_id}"):
        case.query = dict(case.query or {})
        if not _is_refused(case.query.get("wait") or 0):
            case.query["wait"] = _LONGEST_WAIT


def _mostly(body):
    return zlib.crc32(ascii(body).encode()) % 8


def _is_refused(wait):
    try:
        return not 0 <= float(wait) <= 10**7
    except ValueError:
        return True
    except (TypeError, OverflowError):  # a list's last item would count
        return False
