"""`key`, `usage`, `status`, `job` and `batch`, against a real server and scripted workers."""

import json
import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
import typer

from gpupool.cli import COMMANDS
from gpupool.cli.app import _build, run
from tests.cli.test_commands import assert_one_line, posix, start
from tests.client.lines import STALL, batch_file
from tests.client.mock_pool import RESULT, Scripted, job
from tests.end_to_end.pool import MODEL, pool
from tests.host.liveness import wait_until

ODD_NAME = "[/b]机\x1b[2J\nx"
ODD_NAME_SHOWN = "[/b]机\\x1b[2J x"


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    with pool(tmp_path_factory.mktemp("pool")) as it:
        it.add_worker("[red]one[/b]")
        yield it


@pytest.fixture
def gpupool(shared, tmp_path, monkeypatch, capsys):
    """Runs a command in this process, on the server's data folder."""
    monkeypatch.chdir(tmp_path)
    for name in ("GPUPOOL_URL", "GPUPOOL_API_KEY", "GPUPOOL_ADMIN_KEY"):
        monkeypatch.delenv(name, raising=False)

    def command(*words, data=shared.server.data):
        monkeypatch.setattr(sys, "argv", ["gpupool", *map(str, words), "--data-dir", str(data)])
        return run(COMMANDS) or 0, *capsys.readouterr()

    return command


@pytest.fixture
def paused(shared):
    (worker,) = shared.workers
    worker.command("pause").check_returncode()
    wait_until(lambda: worker.view["status"] == "paused", 60)
    yield worker
    worker.command("resume").check_returncode()
    wait_until(lambda: worker.view["status"] == "online", 60)


def printed(result):
    assert result[0] == 0, result
    return result[1]


def as_json(result):
    return json.loads(printed(result))


def test_the_page_names_every_command_and_only_real_flags():
    page = (Path(__file__).parents[2] / "docs" / "commands.md").read_text(encoding="utf-8")
    flags = {"--help"}
    for name, command in typer.main.get_command(_build(COMMANDS)).commands.items():
        for word, leaf in getattr(command, "commands", {"": command}).items():
            assert leaf.hidden or re.search(rf"\| `(pause`, `)?{f'{name} {word}'.strip()}\b", page), (
                name,
                word,
            )
            flags |= {flag for each in leaf.params for flag in each.opts + each.secondary_opts}
    assert set(re.findall(r"--[a-z][a-z-]*", page)) <= flags


def test_a_key_gets_every_limit(gpupool):
    flags = ["--requests-per-minute", 1, "--max-concurrent", 2, "--token-budget", 0, "--allow-guests"]
    made = as_json(
        gpupool("key", "create", *flags, "--model", "a, b", "--model", "c", "--expires", "2d", "--json")
    )
    limits = ("requests_per_minute", "max_concurrent", "token_budget", "allow_guests", "models")
    assert [made[limit] for limit in limits] == [1, 2, 0, True, ["a", "b", "c"]]
    assert (
        timedelta(days=1)
        < datetime.fromisoformat(made["expires_at"]) - datetime.now(UTC)
        <= timedelta(days=2)
    )


def test_a_key_is_made_used_listed_and_revoked(gpupool):
    secret = printed(gpupool("key", "create", ODD_NAME)).strip()
    answer = gpupool("job", "submit", "hi", "--max-tokens", 3, "--wait", "--api-key", secret)
    assert printed(answer) == "0 1 2 \n"
    listed = printed(gpupool("key", "list"))
    assert ODD_NAME_SHOWN in listed
    assert secret not in listed
    used = printed(gpupool("usage", "--by", "key,lender", "--since", "1d"))
    assert re.search(rf"{re.escape(ODD_NAME_SHOWN)} +\[red\]one\[/b\] +1 +2 +3 +5\n", used)
    assert_one_line(gpupool("status", "--api-key", secret), "admin")
    assert secret not in gpupool("key", "revoke", secret)[2]
    assert as_json(gpupool("key", "revoke", ODD_NAME, "--json"))["status"] == "revoked"
    assert_one_line(gpupool("job", "list", "--api-key", secret), "refused the key")


def test_a_name_that_two_keys_share_revokes_neither(gpupool):
    ids = [as_json(gpupool("key", "create", "--name", "twin", "--json"))["id"] for _ in range(2)]
    assert_one_line(gpupool("key", "revoke", "twin"), ids[1])
    assert ids[0] in printed(gpupool("key", "revoke", ids[0]))
    assert ids[1] in printed(gpupool("key", "revoke", "twin"))


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["key", "create", "--expires", "soon"], "30d"),
        (["key", "create", "--expires", "9" * 30 + "d"], "30d"),
        (["key", "create", "--expires", "2001-01-01"], "expires_at"),
        (["key", "create", "--token-budget", "9" * 30], "token_budget"),
        (["key", "create", "\udc80"], "JSON"),
        (["key", "revoke", "nobody"], "key list"),
        (["usage", "--by", "colour"], "lender"),
        (["job", "submit"], "prompt"),
        (["job", "submit", "hi", "--type", "dance"], "llm"),
        (["job", "submit", "hi", "--model", "absent"], "absent"),
        (["job", "submit", "hi", "--temperature", "nan"], "JSON"),
        (["job", "submit", "--params", "{"], "not JSON"),
        (["job", "submit", "--params", "[]"], "object"),
        (["job", "submit", "--params", "@absent.json"], "absent.json"),
        (["job", "show", "job-absent", "--wait"], "job-absent"),
        (["job", "cancel", ""], "not an id"),
        (["batch", "submit", "absent.jsonl"], "absent.jsonl"),
        (["batch", "results", "absent"], "absent"),
    ],
)
def test_a_mistake_is_one_line(gpupool, words, cause):
    assert_one_line(gpupool(*words), cause)


def test_status(gpupool, shared):
    (worker,) = shared.workers
    shown = printed(gpupool("status"))
    assert re.search(rf"\[red\]one\[/b\] +{worker.id} +online", shown)
    assert re.search(rf"{MODEL} .* loaded on cpu", shown)
    assert as_json(gpupool("status", "--json"))["workers"][0]["id"] == worker.id
    assert as_json(gpupool("status", "--local", "--json", data=worker.data))["running"]
    assert_one_line(gpupool("status", data=worker.data), "--local")


def test_a_paused_pool_says_why_work_waits(gpupool, paused, tmp_path):
    assert paused.view["reason"] in printed(gpupool("status"))
    job_id = printed(gpupool("job", "submit", "hi")).strip()
    batch_id = printed(gpupool("batch", "submit", batch_file(tmp_path / "in.jsonl", "hi"))).strip()
    for kind, id in (("job", job_id), ("batch", batch_id)):
        assert re.search("Waiting: .*paused", printed(gpupool(kind, "show", id)))
        assert id in printed(gpupool(kind, "list"))
        status, _, errors = gpupool(kind, "show", id, "--timeout", 0)
        assert status == 1
        assert re.search("error: .* goes on.*paused", errors)
        printed(gpupool(kind, "cancel", id))
        assert gpupool(kind, "show", id, "--wait")[0] == 1
        assert as_json(gpupool(kind, "show", id, "--json"))["status"] == "cancelled"


def test_params_come_from_a_file_and_flags_outrank_them(gpupool, tmp_path):
    params = {"messages": [{"role": "user", "content": "é"}], "max_tokens": 9}
    (tmp_path / "params.json").write_text(json.dumps(params), encoding="utf-16")
    ended = as_json(
        gpupool("job", "submit", "--params", "@params.json", "--max-tokens", 2, "--wait", "--json")
    )
    assert ended["result"]["response"] == "0 1 "
    assert printed(gpupool("job", "show", ended["job_id"])).endswith("\n\n0 1 \n")
    assert "already completed" in printed(gpupool("job", "cancel", ended["job_id"]))


def test_an_answer_cannot_drive_the_terminal(gpupool, monkeypatch):
    with Scripted(job("completed", result=RESULT | {"response": "[b]\x1b[2J\x9b"})) as server:
        monkeypatch.setenv("GPUPOOL_URL", server.url)
        assert printed(gpupool("job", "submit", "hi", "--wait")) == "[b]\\x1b[2J\\x9b\n"
        assert r"[b]\u001b[2J\u009b" in printed(gpupool("job", "show", "job-1", "--json"))


def test_a_batch_from_start_to_end(gpupool, tmp_path):
    batch_id = printed(
        gpupool("batch", "submit", batch_file(tmp_path / "in.jsonl", *"abc"), "--wait")
    ).strip()
    assert "3 of 3 lines answered" in printed(gpupool("batch", "show", batch_id))
    lines = [json.loads(line) for line in printed(gpupool("batch", "results", batch_id)).splitlines()]
    assert [line["response"]["body"]["choices"][0]["message"]["content"] for line in lines] == ["0 1 "] * 3
    assert as_json(gpupool("batch", "results", batch_id, "--json")) == lines
    printed(gpupool("batch", "results", batch_id, "--out", "out.jsonl"))
    assert [json.loads(line) for line in (tmp_path / "out.jsonl").read_bytes().splitlines()] == lines
    assert_one_line(gpupool("batch", "results", batch_id, "--out", "no/such/folder"), "Cannot write")


def test_results_so_far_then_cancel_and_retry(gpupool, tmp_path):
    batch_id = as_json(gpupool("batch", "submit", batch_file(tmp_path / "in.jsonl", STALL, "b"), "--json"))[
        "id"
    ]
    wait_until(lambda: "1 of 2 lines answered" in printed(gpupool("batch", "show", batch_id)), 60)
    _, shown, note = gpupool("batch", "results", batch_id)
    assert (json.loads(shown)["custom_id"], note) == ("line-2", "Results for 1 of 2 lines.\n")
    printed(gpupool("batch", "cancel", batch_id))
    assert "batch retry" in gpupool("batch", "show", batch_id, "--wait")[2]
    assert as_json(gpupool("batch", "retry", batch_id, "--json"))["status"] == "in_progress"
    printed(gpupool("batch", "cancel", batch_id))


def test_bad_lines_are_given_by_number(gpupool, tmp_path):
    path = batch_file(tmp_path / "in.jsonl", "a")
    path.write_text(path.read_text() + "{broken\n[]\n")
    refused = gpupool("batch", "submit", path)
    assert_one_line(refused, "Line 2")
    assert refused[2].count("Line 2") == 1
    assert "\nLine 3" in printed(gpupool(*re.search("`gpupool (.*?)`", refused[2])[1].split()))


@posix
def test_a_terminal_gets_bars_and_ctrl_c_leaves_the_batch_running(gpupool, shared, tmp_path, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    path = batch_file(tmp_path / "in.jsonl", "a", STALL)
    screen, terminal = os.openpty()
    seen = b""
    with start(
        "batch", "submit", path, "--wait", "--data-dir", shared.server.data, stderr=terminal
    ) as process:
        os.close(terminal)
        while b"1 of 2 lines answered" not in seen:
            seen += os.read(screen, 4096)
        process.send_signal(signal.SIGINT)
        with suppress(OSError):
            while more := os.read(screen, 4096):
                seen += more
        batch_id = process.communicate()[0].decode().strip()
    os.close(screen)
    assert process.returncode == 130
    assert all(part.encode() in seen for part in ("━", "Checking the lines", "It goes on"))
    assert as_json(gpupool("batch", "show", batch_id, "--json"))["status"] == "in_progress"
    printed(gpupool("batch", "cancel", batch_id))


@pytest.mark.parametrize("module", ["typer", "gpupool.cli.display", "httpx2"])
def test_ctrl_c_during_an_import_prints_nothing(module, tmp_path):
    code = f"""
import sys
def interrupt(event, arguments):
    if event == "import" and arguments[0] == {module!r}:
        raise KeyboardInterrupt
sys.addaudithook(interrupt)
from gpupool.cli import main
main()
"""
    done = subprocess.run(
        [sys.executable, "-c", code, "key", "list", "--data-dir", tmp_path], capture_output=True
    )
    assert (done.returncode, done.stderr) == (130, b"")
