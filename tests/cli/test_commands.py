"""The command line as a process: its help, its errors, `chat` and `bench`."""

import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from importlib import metadata

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpupool.cli.terminal import inert
from gpupool.client.bench import AT_ONCE
from gpupool.config.datadir import DataDir
from tests.client.mock_openai import MockOpenAI, chunk

COMMAND = [sys.executable, "-m", "gpupool"]
posix = pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal and SIGINT")


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("GPUPOOL_API_KEY", "GPUPOOL_ADMIN_KEY"):
        monkeypatch.delenv(name, raising=False)
    with MockOpenAI() as server:
        monkeypatch.setenv("GPUPOOL_URL", server.url)
        yield server


def gpupool(*args, stdin=b""):
    done = subprocess.run([*COMMAND, *args], input=stdin, capture_output=True, check=False)
    return done.returncode, done.stdout.decode(), done.stderr.decode()


@contextmanager
def start(*args, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE):
    with subprocess.Popen([*COMMAND, *args], stdin=stdin, stdout=subprocess.PIPE, stderr=stderr) as process:
        try:
            yield process
        finally:
            process.kill()


def read_until(process, ending):
    seen = b""
    while not seen.endswith(ending):
        byte = process.stdout.read(1)
        assert byte, seen
        seen += byte


def assert_one_line(result, cause):
    status, _, errors = result
    assert status != 0
    assert errors.count("\n") == 1
    assert cause in errors


def test_help_imports_nothing_slow():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", *COMMAND[1:], "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    assert all(f"  {command} " in done.stdout for command in ("up", "chat", "bench"))
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "fastapi", "pydantic", "httpx2", "huggingface_hub"}


def test_version():
    assert gpupool("--version")[:2] == (0, f"gpupool {metadata.version('gpupool')}\n")


def test_a_mistyped_flag_is_one_line():
    assert_one_line(gpupool("chat", "--mdel", "x"), "--model")


def test_one_prompt_from_arguments(server):
    assert gpupool("chat", "--system", "Be brief", "--model", "second", "two", "words") == (0, "w w \n", "")
    assert server.requests[0]["model"] == "second"
    assert server.requests[0]["messages"] == [
        {"role": "system", "content": "Be brief"},
        {"role": "user", "content": "two words"},
    ]


def test_one_prompt_from_a_pipe(server):
    assert gpupool("chat", stdin="\ufeff你好\nthere\n".encode())[0] == 0
    assert server.requests[0]["model"] == "first"
    assert server.requests[0]["messages"] == [{"role": "user", "content": "你好\nthere"}]
    assert_one_line(gpupool("chat", stdin=b" \n"), "empty")
    assert_one_line(gpupool("chat", stdin=b"\xff\xfe"), "UTF-8")


def test_the_local_server_is_found_and_no_proxy_comes_between(server, tmp_path, monkeypatch):
    monkeypatch.delenv("GPUPOOL_URL")
    assert_one_line(gpupool("chat", "hi", "--data-dir", tmp_path), "gpupool up")
    DataDir(tmp_path).remember_url(server.url)
    key = DataDir(tmp_path).admin_key()
    with MockOpenAI() as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        assert gpupool("chat", "hi", "--data-dir", tmp_path)[0] == 0
    assert (server.keys, proxy.keys) == ({f"Bearer {key}"}, set())


def test_an_answer_cannot_drive_the_terminal(server, monkeypatch):
    pieces = ["[bold]a[/red]\x1b", "[2J\x9b\x07\r\n\té😀"]
    server.script = lambda request: [*map(chunk, pieces), chunk(finish="length")]
    _, shown, errors = gpupool("chat", "hi")
    assert shown == "[bold]a[/red]\\x1b[2J\\x9b\\x07\n\té😀\n"
    assert "length limit" in errors
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    assert gpupool("chat", "hi")[0] == 0


@given(st.text(st.characters(max_codepoint=0xFF)))
def test_inert_text_has_no_control_character(text):
    assert all(c in "\n\t" or " " <= c <= "~" or c >= "\xa0" for c in inert(text))


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        (({"error": {"message": "no\nsuch \x1b[31mmodel"}}, 404), "404: no such \\x1b[31mmodel"),
        (({}, 401), "needs a key"),
        ((b"<html>Bad gateway</html>", 502), "502"),
        ((b"<html>A web site</html>",), "does not answer as OpenAI does"),
        ([chunk("half")], "broke off"),
        ([chunk("half"), {"error": {"message": "the worker died"}}], "the worker died"),
    ],
)
def test_a_failed_answer_is_one_line_and_a_failure(server, script, cause):
    server.script = lambda request: script
    assert_one_line(gpupool("chat", "hi"), cause)


def test_a_server_with_no_model_and_no_server(server):
    server.models = []
    assert_one_line(gpupool("chat", "hi"), "serves no model")
    server.stop()
    assert_one_line(gpupool("bench", server.url), "Cannot reach")


@posix
def test_a_conversation_outlives_ctrl_c_and_errors(server):
    answers = {"long": [chunk("partial"), "wait for a hang-up"], "bad": ({"error": "too long"}, 400)}
    server.script = lambda request: answers.get(request["messages"][-1]["content"]) or server.obey(request)
    keyboard, terminal = os.openpty()
    with start("chat", "--system", "rules", stdin=terminal) as process:
        os.write(keyboard, b"one\n\nlong\n")
        read_until(process, b"partial")
        process.send_signal(signal.SIGINT)
        server.hangups.get(timeout=60)
        os.write(keyboard, b"bad\ntwo\n/clear\nthree\n\x04")
        _, errors = process.communicate()
    os.close(keyboard)
    os.close(terminal)
    assert process.returncode == 0
    assert b"400: too long" in errors
    histories = [[message["content"] for message in request["messages"]] for request in server.requests]
    assert histories[-2:] == [["rules", "one", "w w ", "long", "partial", "two"], ["rules", "three"]]


@pytest.mark.skipif(sys.platform != "linux", reason="signals a thread by its id")
@pytest.mark.parametrize("thread", [0, -1], ids=["the waiting thread", "another thread"])
def test_ctrl_c_ends_a_bench_whose_requests_hang(server, thread):
    def script(request):
        if request["max_tokens"] == 1:
            return server.obey(request)
        server.hangups.put("waiting")
        return ["wait for a hang-up"]

    server.script = script
    with start("bench") as process:
        for _ in range(AT_ONCE):
            server.hangups.get(timeout=60)
        os.kill(psutil.Process(process.pid).threads()[thread].id, signal.SIGINT)
        _, errors = process.communicate(timeout=60)
    assert process.returncode == 130
    assert b"Traceback" not in errors


def test_bench_prints_json_and_keeps_the_stored_key_to_itself(server, tmp_path):
    DataDir(tmp_path).remember_url(server.url)
    DataDir(tmp_path).admin_key()
    with MockOpenAI() as other:
        status, shown, _ = gpupool("bench", f"{other.url}/v1", "--json", "--data-dir", tmp_path)
    assert (status, other.keys) == (0, {None})
    rounds = {name: len(figure["rounds"]) for name, figure in json.loads(shown)["figures"].items()}
    assert rounds == {"single": 3, "first_token": 3, "batch": 3, "prefix": 3}


def test_bench_prints_a_table_with_its_notes(server):
    server.script = lambda request: server.obey(request, tokens=min(request["max_tokens"], 100))
    status, shown, _ = gpupool("bench", server.url, "--api-key", "mine", "--model", "second")
    assert (status, server.keys) == (0, {"Bearer mine"})
    assert [line.split()[0] for line in shown.splitlines()] == [
        "second",
        "single",
        "first",
        "batch",
        "prefix",
        "Note:",
    ]
