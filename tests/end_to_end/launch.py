"""Starting the real `gpupool`, and checking that it leaves nothing behind."""

import os
import re
import subprocess
import sys
from contextlib import contextmanager, suppress

import httpx2
import openai
import psutil

from gpupool.config.datadir import DataDir
from gpupool.transport.tls import pinned
from tests.host.liveness import wait_until, wait_until_gone

ENDLESS = {"prompt": "Once", "n": 8, "max_tokens": 8000, "extra_body": {"ignore_eos": True}}


def after(setup):
    """The real program, once `setup` has run."""
    return "-c", f"{setup}\nfrom gpupool.cli import main\nmain()"


def environment(extra=None):
    return {name: value for name, value in os.environ.items() if not name.startswith("GPU")} | (extra or {})


class Program:
    """A command that keeps running. It works in `folder`, which holds its output and its data folder."""

    def __init__(self, folder, words, env=None, program=("-m", "gpupool")):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.data = folder, folder / "data"
        self.words, self.env, self.program = words, env, program
        self.start()

    def start(self):
        command = [sys.executable, *self.program, *map(str, self.words), "--data-dir", self.data]
        with (self.folder / "stdout").open("w") as stdout, (self.folder / "stderr").open("w") as stderr:
            self.process = subprocess.Popen(
                command,
                cwd=self.folder,
                env=environment(self.env),
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )
        return self

    @property
    def stdout(self):
        return (self.folder / "stdout").read_text()

    @property
    def stderr(self):
        return (self.folder / "stderr").read_text()

    def wait_for(self, condition):
        wait_until(lambda: condition() or self.process.poll() is not None, 300)
        assert self.process.poll() is None, self.stderr

    def children(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def stop(self, number):
        """Signal it as a terminal would, with its whole group, and see every process go. Gives its status."""
        children = self.children()
        os.killpg(self.process.pid, number)
        status = self.process.wait(30)
        wait_until_gone(children)
        assert "Traceback" not in self.stderr, self.stderr
        return status

    def kill(self):
        self.process.kill()
        self.process.wait()

    def freeze(self):
        """Suspend it and its engines, as if the machine slept."""
        self.frozen = [psutil.Process(self.process.pid), *self.children()]
        for process in self.frozen:
            process.suspend()

    def thaw(self):
        for process in self.frozen:
            with suppress(psutil.NoSuchProcess):
                process.resume()

    def restart(self):
        """Kill it if it still runs, and start it again with the same data folder."""
        self.kill()
        return self.start().wait_ready()

    def refusal(self):
        """The one line with which it gives up."""
        assert self.process.wait(300) == 1
        (line,) = self.stderr.splitlines()
        return line


class Server(Program):
    """`gpupool server` or `gpupool up`. Its `http` client sends no key, and `admin` sends the admin's."""

    def wait_ready(self):
        self.wait_for(lambda: "\ncurl " in self.stdout)
        self.url, self.key = (re.search(rf"^{row}: +(.*)", self.stdout, re.M)[1] for row in ("URL", "Key"))
        self.root = self.url.removesuffix("/v1")
        self.port = httpx2.URL(self.url).port
        self.words = [*self.words, "--port", self.port]  # for a restart
        self.curl = re.search("^curl .*", self.stdout, re.M)[0]
        pin = DataDir(self.data).pin()
        options = {"base_url": self.root, "trust_env": False, "timeout": 120, "verify": pinned(pin or "")}
        self.http = httpx2.Client(**options)
        self.admin = httpx2.Client(**options, headers={"Authorization": f"Bearer {self.key}"})
        self.sdk = openai.OpenAI(base_url=self.url, api_key=self.key, max_retries=0, http_client=self.http)
        return self

    @property
    def model(self):
        return self.sdk.models.list().data[0].id


@contextmanager
def launch(folder, *flags, env=None, program=("-m", "gpupool")):
    """`gpupool up`."""
    up = Server(folder, ["up", "--port", "0", *flags], env, program)
    try:
        yield up
    finally:
        up.kill()
