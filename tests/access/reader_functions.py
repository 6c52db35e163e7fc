"""Functions for reader processes. This module imports little, since each reader imports it."""

import os
import signal
import threading
from pathlib import Path

from heldout_core.errors import InvalidInput
from heldout_core.seal import ledger_keys


def reverse_content(backend, content):
    return os.getpid(), content[::-1]


def block_forever(backend, content):
    threading.Event().wait()


def report_pid_and_block(backend, content):
    Path(content.decode()).write_text(str(os.getpid()))
    block_forever(backend, content)


def allocate_and_block(backend, content):
    block_forever(backend, b"x" * 2**29)


def fail_allocation(backend, content):
    return bytearray(2**60)


def exit_with_error(backend, content):
    os._exit(70)


def quote_content(backend, content):
    raise InvalidInput(content.decode(), "file")


def kill_after_saving_files(function, backend, content):
    ledger_keys.register_table = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    return function(backend, content)


def kill_after_commit(function, backend, content):
    function(backend, content)
    os.kill(os.getpid(), signal.SIGKILL)
