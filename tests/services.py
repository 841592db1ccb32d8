"""A real PostgreSQL and a real NATS server on loopback, which a test can stop, kill, freeze and restart.

with Postgres() as postgres, Nats() as nats:
    flags = "--database-url", postgres.new_database(), "--nats-url", nats.url
    postgres.kill()
    postgres.start()
"""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
import uuid
from contextlib import suppress
from pathlib import Path

import psutil
import psycopg
import pytest

_PATIENCE = 60  # seconds, for a start or a stop


def program(name, package):
    """Debian keeps PostgreSQL's programs, and nats-server, off an ordinary PATH."""
    versions = sorted(Path("/usr/lib/postgresql").glob("*/bin"), key=lambda path: float(path.parent.name))
    folders = [*map(str, reversed(versions)), os.environ["PATH"], "/usr/sbin"]
    if found := shutil.which(name, path=os.pathsep.join(folders)):
        return found
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"Install {package} to run this test.")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class _Service:
    """It keeps its port and its data from one `start` to the next."""

    last_signal = signal.SIGKILL  # once its data is no longer wanted

    def __init__(self):
        self.port, self.process, self.user, self._frozen = free_port(), None, {}, []

    def __enter__(self):
        self.folder = Path(
            tempfile.mkdtemp(prefix="gpupool-service-")
        )  # pytest's folders admit no other user
        try:
            self._prepare()
            return self.start()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_):
        self.stop(self.last_signal)
        shutil.rmtree(self.folder)

    def _prepare(self):
        pass

    @property
    def running(self):
        return self.process is not None and self.process.poll() is None

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def start(self):
        """Returns once it answers. One that runs already is only thawed."""
        self.thaw()
        if not self.running:
            with (self.folder / "log").open("a") as log:
                options = {"stdout": log, "stderr": log, "cwd": self.folder, "start_new_session": True}
                self.process = subprocess.Popen(self._command(), **options, **self.user)
        deadline = time.monotonic() + _PATIENCE
        while not self._answers():
            assert self.running, self.log
            assert time.monotonic() < deadline, self.log
            time.sleep(0.02)
        return self

    def stop(self, number=signal.SIGINT):
        """As its admin would: clients are told."""
        self.thaw()
        if self.running:
            self.process.send_signal(number)
            self.process.wait(_PATIENCE)

    def kill(self):
        """All its processes, with no warning."""
        if not self.running:
            return
        self.freeze()
        doomed, self._frozen = self._frozen, []
        for process in doomed:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()
        for process in doomed:
            with suppress(psutil.NoSuchProcess):
                while process.status() != psutil.STATUS_ZOMBIE:
                    time.sleep(0.005)

    def freeze(self):
        """Its connections stay open, and nothing answers on them."""
        first = psutil.Process(self.process.pid)
        first.suspend()  # so that it starts no further child
        self._frozen = [first, *first.children(recursive=True)]
        for process in self._frozen[1:]:
            with suppress(psutil.NoSuchProcess):
                process.suspend()

    def thaw(self):
        while self._frozen:
            with suppress(psutil.NoSuchProcess):
                self._frozen.pop().resume()


class Postgres(_Service):
    """`durable=False` turns fsync off. Commits then outlive the processes still, but not the machine."""

    last_signal = signal.SIGQUIT  # it ends its children, and writes no checkpoint

    def __init__(self, durable=False):
        super().__init__()
        self.durable = durable
        self.initdb, self.postgres = (program(name, "postgresql") for name in ("initdb", "postgres"))
        if os.geteuid() == 0:  # which PostgreSQL refuses to be
            self.user = {"user": "postgres", "group": "postgres", "extra_groups": []}

    def _prepare(self):
        if self.user:
            shutil.chown(self.folder, "postgres", "postgres")
        command = [
            self.initdb,
            "--no-sync",
            "-A",
            "trust",
            "-U",
            "gpupool",
            "-E",
            "UTF8",
            "--no-locale",
            "data",
        ]
        subprocess.run(command, cwd=self.folder, check=True, stdout=subprocess.DEVNULL, **self.user)

    def _command(self):
        settings = {
            "listen_addresses": "127.0.0.1",
            "port": self.port,
            "unix_socket_directories": "",
            "shared_buffers": "32MB",
            "dynamic_shared_memory_type": "mmap",  # in its folder, so that a kill leaves nothing elsewhere
            "fsync": "on" if self.durable else "off",
        }
        return [self.postgres, "-D", "data", *(f"--{name}={value}" for name, value in settings.items())]

    def _answers(self):
        try:
            psycopg.connect(self.url("postgres"), connect_timeout=5).close()
        except psycopg.OperationalError:
            return False
        return True

    def url(self, name):
        return f"postgresql://gpupool@127.0.0.1:{self.port}/{name}"

    def new_database(self):
        """The URL of an empty one."""
        name = f"pool_{uuid.uuid4().hex}"
        with psycopg.connect(self.url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name} STRATEGY file_copy")
        return self.url(name)


class Nats(_Service):
    """`flags` go to nats-server."""

    def __init__(self, *flags):
        super().__init__()
        self.command = [
            program("nats-server", "nats-server"),
            "-a",
            "127.0.0.1",
            "-p",
            str(self.port),
            *flags,
        ]
        self.url = f"nats://127.0.0.1:{self.port}"

    def _command(self):
        return self.command

    def _answers(self):
        try:
            with socket.create_connection(("127.0.0.1", self.port), 5) as line:
                return line.recv(4) == b"INFO"
        except OSError:
            return False
