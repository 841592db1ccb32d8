"""Starting the real `gpupool up`, and checking that it leaves nothing behind."""

import os
import re
import subprocess
import sys
from contextlib import contextmanager

import httpx2
import openai
import psutil

from tests.host.liveness import wait_until, wait_until_gone

ENDLESS = {"prompt": "Once", "n": 8, "max_tokens": 8000, "extra_body": {"ignore_eos": True}}


class Up:
    def __init__(self, process, folder):
        self.process, self.folder = process, folder

    @property
    def stdout(self):
        return (self.folder / "stdout").read_text()

    @property
    def stderr(self):
        return (self.folder / "stderr").read_text()

    def wait_for(self, condition):
        wait_until(lambda: condition() or self.process.poll() is not None, 300)
        assert self.process.poll() is None, self.stderr

    def wait_ready(self):
        self.wait_for(lambda: "\ncurl " in self.stdout)
        self.url, self.key = (re.search(rf"^{row}: +(.*)", self.stdout, re.M)[1] for row in ("URL", "Key"))
        self.curl = re.search("^curl .*", self.stdout, re.M)[0]
        self.http = httpx2.Client(base_url=self.url.removesuffix("/v1"), trust_env=False, timeout=120)
        self.sdk = openai.OpenAI(base_url=self.url, api_key=self.key, max_retries=0, http_client=self.http)
        self.model = self.sdk.models.list().data[0].id
        return self

    def children(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def stop(self, number):
        """Signal it as a terminal would, with its whole group, and see every process go. Gives its status."""
        children = self.children()
        assert children
        os.killpg(self.process.pid, number)
        status = self.process.wait(30)
        wait_until_gone(children)
        assert "Traceback" not in self.stderr
        return status

    def refusal(self):
        """The one line with which it gives up."""
        assert self.process.wait(300) == 1
        (line,) = self.stderr.splitlines()
        return line


@contextmanager
def launch(folder, *flags, env=None, program=("-m", "gpupool")):
    command = [sys.executable, *program, "up", "--port", "0", "--data-dir", folder / "data", *flags]
    clean = {name: value for name, value in os.environ.items() if not name.startswith("GPU")}
    with (folder / "stdout").open("w") as stdout, (folder / "stderr").open("w") as stderr:
        process = subprocess.Popen(
            command, cwd=folder, env=clean | (env or {}), stdout=stdout, stderr=stderr, start_new_session=True
        )
    try:
        yield Up(process, folder)
    finally:
        process.kill()
        process.wait()
