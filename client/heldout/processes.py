"""Child processes that exit when their parent does, even if it is killed."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterable, Mapping
from pathlib import Path

type Process = subprocess.Popen[bytes]
CHILD_PROCESS_VARIABLE = "HELDOUT_TETHERED"
TERMINATION_TIMEOUT_SECONDS = 10


def spawn_process(
    arguments: Iterable[str], environment: Mapping[str, str], stdout: int | None = None
) -> Process:
    """Start a `heldout` command.

    It gets a new session, so that Ctrl-C reaches only the parent, which stops it cleanly.
    """
    return subprocess.Popen(
        # -P keeps files in the current directory from shadowing installed modules.
        [sys.executable, "-P", "-m", "heldout", *arguments],
        stdin=subprocess.PIPE,
        stdout=stdout,
        env={**os.environ, **environment, CHILD_PROCESS_VARIABLE: "1"},
        start_new_session=True,
    )


def exit_with_parent() -> None:
    """In a spawned process: stop once the parent's end of standard input closes."""
    if not os.environ.pop(CHILD_PROCESS_VARIABLE, None):
        return
    # On Windows, loading NumPy's or SciPy's libraries inspects standard input, and hangs while
    # another thread reads it. So the pipe moves to a descriptor of its own.
    pipe = os.dup(sys.stdin.fileno())
    with Path(os.devnull).open("rb") as null_device:
        os.dup2(null_device.fileno(), sys.stdin.fileno())

    def wait_for_parent_exit() -> None:
        os.read(pipe, 1)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=wait_for_parent_exit, daemon=True).start()


def stop_processes(processes: Iterable[Process]) -> None:
    processes = list(processes)
    for process in processes:
        process.terminate()
    for process in processes:
        # Leaving the block closes the pipes and waits.
        with process:
            try:
                process.wait(TERMINATION_TIMEOUT_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()
