"""Real engine processes, forked from one that has imported torch and transformers: each saves 8 s of CPU.

with forking() as engine:
    it.lend("one", 1, engine=engine)

A worker starts a stub, which hands its pipes to the fork. Either ends when the other does.
"""

import gc
import json
import os
import pkgutil
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

_MESSAGE_BYTES = 2**20


@contextmanager
def forking(maker="gpupool.worker.child:_engine", modules=()):
    """Gives the stub's command. `maker` names the function that makes an engine from its type and keys.

    `modules` are imported before any fork too.
    """
    from gpupool.worker.engine_process import engine_environment

    with tempfile.TemporaryDirectory() as folder, _socket() as listener:
        listener.bind(path := f"{folder}/socket")
        listener.listen()
        command = [sys.executable, "-m", __name__, str(listener.fileno()), maker, *modules]
        root, kept = Path(__file__).parents[2], [listener.fileno()]
        with subprocess.Popen(command, cwd=root, env=engine_environment(), pass_fds=kept) as origin:
            try:
                yield sys.executable, "-I", "-S", __file__, path
            finally:
                origin.kill()


def _socket():
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def _stub(path):
    with _socket() as line:
        line.connect(path)
        surroundings = str(Path.cwd()), os.environ | {"WORKER_PID": str(os.getppid())}
        socket.send_fds(line, [json.dumps(surroundings).encode()], [0, 1, 2])
        line.recv(1)


def _origin(listener, maker, *modules):
    gc.disable()
    import transformers.models.llama.modeling_llama  # noqa: F401

    import gpupool.engines.native.engine
    import gpupool.runtime.pace
    import gpupool.worker.sizing
    import gpupool.worker.space  # noqa: F401
    from gpupool.worker.child import EngineHost

    for module in modules:
        pkgutil.resolve_name(module)
    make_engine = pkgutil.resolve_name(maker)
    gc.freeze()
    gc.enable()
    while True:
        line, _ = listener.accept()
        message, pipes, *_ = socket.recv_fds(line, _MESSAGE_BYTES, 3)
        if message and not os.fork():
            break
        line.close()
        for pipe in pipes:
            os.close(pipe)
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass

    os.setsid()
    for number, pipe in enumerate(pipes):
        os.dup2(pipe, number)
        os.close(pipe)
    folder, environment = json.loads(message)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    threading.Thread(target=lambda: (line.recv(1), os._exit(1)), daemon=True).start()
    EngineHost().run(make_engine)


if __name__ == "__main__":
    if len(sys.argv) == 2:
        _stub(sys.argv[1])
    else:
        _origin(socket.socket(fileno=int(sys.argv[1])), *sys.argv[2:])
