"""Reader processes, which parse users' files so that no file can exhaust or crash the API.

A file is sent to a reader in chunks, and its output returns in chunks. A reader is reused, since
its first call is slow, unless it has been killed or has retained much memory.
"""

import gc
import io
import logging
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import IO, Any

import psutil
import pyarrow

from heldout_core import logs
from heldout_core.errors import HeldoutError, InvalidInput, Unavailable
from heldout_core.parallel import cpu_count
from heldout_core.settings import Settings
from heldout_core.store.backend import Backend

CHUNK_BYTES = 2**20
MONITOR_INTERVAL_SECONDS = 0.02
# A service that is started for one short command has exited by then.
WARM_UP_DELAY_SECONDS = 0.5
MAX_IDLE_BYTES = 768 * 2**20
# A reader that has run a backbone may also keep torch and the weights, which take seconds to load.
BACKBONE_IDLE_BYTES = 2**30
# A message may quote a cell or a column name, which can be as long as the file.
MAX_MESSAGE_LENGTH = 5000
SIGKILL_EXIT_CODE = -9
SMALLER_FILE_HINT = "Send fewer rows or columns, or the table as Parquet."
logger = logging.getLogger(__name__)

type ReaderFunction[Result] = Callable[[Backend, bytes], tuple[Result, bytes]]
"""Takes the file's content. Returns a small result, and an output of any size."""


class ReaderPool:
    """Starts a reader whenever none is idle, so the caller must limit the concurrent calls.

    Readers import the main module, so a script that creates a pool needs a `__main__` guard.
    """

    def __init__(self, settings: Settings, preloaded_modules: Sequence[str] = ()) -> None:
        self._settings = settings
        self._lock = threading.Lock()
        self._is_closed = False
        self._readers: set[_Reader] = set()
        self._idle_readers: list[_Reader] = []
        # On Linux, readers are forked from one process that has imported these modules.
        multiprocessing.set_forkserver_preload(["__main__", __name__, *preloaded_modules])
        # Keeps files in the current directory from shadowing the standard library there.
        os.environ["PYTHONSAFEPATH"] = "1"

    @contextmanager
    def keep_warm(self) -> Iterator[None]:
        """Start a reader in the background, and close the pool after the block."""
        timer = threading.Timer(WARM_UP_DELAY_SECONDS, self._warm_up)
        timer.daemon = True
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            self.close()

    def call[Result](
        self, function: ReaderFunction[Result], file: IO[bytes], output: IO[bytes] | None = None
    ) -> Result:
        """Call `function` in a reader, and write its output to `output`."""
        reader = self._acquire()
        try:
            result: Result = reader.call(function, file, output or io.BytesIO())
            return result
        finally:
            self._release(reader)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            for reader in self._readers:
                reader.kill()
            while self._idle_readers:
                self._idle_readers.pop().close()

    def _warm_up(self) -> None:
        if sys.platform != "win32":
            # Children inherit the mask, so Ctrl-C prints no traceback from their imports.
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        with suppress(Unavailable):
            self._release(self._acquire())

    def _acquire(self) -> _Reader:
        with self._lock:
            if self._is_closed:
                raise Unavailable("The service is stopping. Try again shortly.")
            while self._idle_readers:
                if (reader := self._idle_readers.pop()).is_reusable():
                    return reader
                self._discard(reader)
        reader = _Reader(self._settings)
        with self._lock:
            self._readers.add(reader)
        return reader

    def _release(self, reader: _Reader) -> None:
        with self._lock:
            if reader.is_reusable() and not self._is_closed:
                self._idle_readers.append(reader)
            else:
                self._discard(reader)

    def _discard(self, reader: _Reader) -> None:
        self._readers.discard(reader)
        reader.close()


class _Reader:
    """The parent's handle on one reader process."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._is_killed = False
        self._has_torch = False
        self._limit_error: HeldoutError | None = None
        self._connection, child_connection = multiprocessing.Pipe()
        self._process = multiprocessing.Process(
            target=_serve_calls, args=(child_connection, settings), name="reader", daemon=True
        )
        try:
            with child_connection:
                self._process.start()
        except (EOFError, OSError) as error:
            self._connection.close()
            logger.warning("A reader could not start: %r", error)
            raise Unavailable("No process could be started to read the file. Try again.") from error

    def call(self, function: ReaderFunction[Any], file: IO[bytes], output: IO[bytes]) -> Any:
        is_finished = threading.Event()
        max_bytes = self._get_resident_bytes() + self._settings.reader_megabytes * 2**20
        monitor = threading.Thread(
            target=self._enforce_limits, args=(max_bytes, is_finished), daemon=True
        )
        monitor.start()
        try:
            self._connection.send(function)
            _send_file(self._connection, file)
            result, self._has_torch = self._connection.recv()
            _receive_file(self._connection, output)
        except EOFError, ConnectionError:
            self._process.join()
            self._is_killed = True
            raise self._limit_error or _build_exit_error(self._process.exitcode) from None
        except BaseException:
            # The pipe is in the middle of a call, so the reader cannot be reused.
            self.kill()
            if self._limit_error:
                # A reader that is killed within a message causes a plain OSError.
                raise self._limit_error from None
            raise
        finally:
            is_finished.set()
            monitor.join()
        if isinstance(result, Exception):
            raise result
        return result

    def is_reusable(self) -> bool:
        if self._is_killed or not self._process.is_alive():
            return False
        max_bytes = MAX_IDLE_BYTES + (BACKBONE_IDLE_BYTES if self._has_torch else 0)
        return self._get_resident_bytes() < max_bytes

    def kill(self) -> None:
        self._is_killed = True
        self._process.kill()

    def close(self) -> None:
        self.kill()
        self._process.join()
        self._connection.close()

    def _get_resident_bytes(self) -> int:
        with suppress(psutil.NoSuchProcess):
            return int(psutil.Process(self._process.pid).memory_info().rss)
        return 0

    def _enforce_limits(self, max_bytes: int, is_finished: threading.Event) -> None:
        """Poll the resident size. An rlimit would also count what allocators merely reserve."""
        settings = self._settings
        deadline = time.monotonic() + settings.reader_seconds
        while not is_finished.wait(MONITOR_INTERVAL_SECONDS):
            if self._get_resident_bytes() > max_bytes:
                cause = f"{settings.reader_megabytes:,} MiB of memory (HELDOUT_READER_MEGABYTES)"
            elif time.monotonic() > deadline:
                cause = f"{settings.reader_seconds:g} seconds (HELDOUT_READER_SECONDS)"
            else:
                continue
            message = f"Reading the file takes more than {cause}. {SMALLER_FILE_HINT}"
            self._limit_error = InvalidInput(message, "file")
            self.kill()
            return


def _build_exit_error(exit_code: int | None) -> HeldoutError:
    logger.warning("A reader ended with status %s", exit_code)
    if exit_code in (SIGKILL_EXIT_CODE, -signal.SIGTERM):
        return Unavailable(
            "The process that was reading the file was killed, as happens when the machine runs "
            f"out of memory. Try again. {SMALLER_FILE_HINT}"
        )
    return InvalidInput(
        f"The process that was reading the file crashed with status {exit_code}. The file may be "
        "damaged or too large for the machine's memory. Save it again, or send fewer rows.",
        "file",
    )


def _send_file(connection: Connection, file: IO[bytes]) -> None:
    while chunk := file.read(CHUNK_BYTES):
        connection.send_bytes(chunk)
    connection.send_bytes(b"")


def _receive_file(connection: Connection, file: IO[bytes]) -> None:
    while chunk := connection.recv_bytes():
        file.write(chunk)


def _serve_calls(connection: Connection, settings: Settings) -> None:
    """The main function of a reader process."""
    # Ctrl-C reaches the whole process group, and the parent stops its readers.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    logs.configure_logging(settings)
    # Wide tables allocate many objects that stay alive, so collect less often.
    gc.freeze()
    gc.set_threshold(20_000)
    # Arrow's default is OMP_NUM_THREADS, which is set to 1 for the workers.
    pyarrow.set_cpu_count(cpu_count())
    backend = Backend(settings, set_up=False)
    with suppress(EOFError, ConnectionError):
        while True:
            _serve_call(connection, backend)


def _serve_call(connection: Connection, backend: Backend) -> None:
    function = connection.recv()
    file = io.BytesIO()
    output = b""
    _receive_file(connection, file)
    try:
        result, output = function(backend, file.getvalue())
    except Exception as error:
        result = _convert_error(error)
    connection.send((result, "torch" in sys.modules))
    _send_file(connection, io.BytesIO(output))


def _convert_error(error: Exception) -> Exception:
    """Return an exception of bounded size that the parent can reconstruct."""
    if isinstance(error, MemoryError):
        message = f"Reading the file takes more memory than the service has. {SMALLER_FILE_HINT}"
        return InvalidInput(message, "file")
    if isinstance(error, HeldoutError) and len(error.message) > MAX_MESSAGE_LENGTH:
        return InvalidInput(f"{error.message[:MAX_MESSAGE_LENGTH]}...", error.field)
    if isinstance(error, HeldoutError | FileNotFoundError):
        return error
    logger.error("A reader failed", exc_info=error)
    return RuntimeError(f"A reader failed with {type(error).__name__}.")


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(0)
