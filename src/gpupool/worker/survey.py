"""Measuring this machine. That imports torch, so it is done by this module's program, in a child process."""

import sys
import threading
from contextlib import suppress

import msgspec
from msgspec import Struct

from gpupool.errors import GpupoolError
from gpupool.host.processes import exit_group, parent_pipes, python_module, spawn
from gpupool.worker.engine_process import engine_environment


class Machine(Struct, frozen=True):
    device: str
    memory_bytes: int  # free for a model
    bandwidth: float  # bytes a second


async def survey_machine(device_id: int, max_memory_gb: float | None) -> Machine:
    question = msgspec.json.encode((device_id, max_memory_gb)).decode()
    async with spawn([*python_module(__name__), question], engine_environment()) as child:
        reply = await child.reader.read()
        if not reply:
            raise GpupoolError(
                f"Cannot measure this machine ({await child.end()}). Name a model with --model."
            )
    answer: Machine | str = msgspec.json.Decoder(Machine | str).decode(reply)
    if isinstance(answer, str):
        raise GpupoolError(answer)
    return answer


def _measure(device_id: int, max_memory_gb: float | None) -> Machine | str:
    """The machine, or why no model can run on it."""
    try:
        from gpupool.engines.hardware import survey

        hardware = survey(device_id, max_memory_gb)
    except ImportError as error:
        return f"Cannot run a model here ({error}). Install gpupool[worker]."
    except GpupoolError as error:
        return str(error)
    return Machine(hardware.device, hardware.memory_bytes, hardware.bandwidth)


def _main() -> None:
    from_parent, to_parent = parent_pipes()

    def follow_parent() -> None:
        from_parent.read()
        exit_group()

    threading.Thread(target=follow_parent, daemon=True).start()
    answer = _measure(*msgspec.json.decode(sys.argv[1]))
    with suppress(OSError), to_parent:
        to_parent.write(msgspec.json.encode(answer))
    exit_group()


if __name__ == "__main__":
    _main()
