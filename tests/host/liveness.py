"""Whether processes are really gone."""

import time

import psutil


def is_alive(process):
    """An orphan stays a zombie where init does not reap, as in many containers."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return result


def wait_until_gone(processes):
    try:
        wait_until(lambda: not any(map(is_alive, processes)), 20)
    finally:
        for process in filter(is_alive, processes):
            process.kill()
