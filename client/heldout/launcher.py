"""Starting a service on this machine, or finding the one that is running.

filelock and the settings are imported where they are used, since every client imports this module.
"""

import os
import re
import socket
import subprocess
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path

from heldout import processes
from heldout.connection import Connection
from heldout.errors import ServiceError

READY = "Heldout is at"
START_TIMEOUT_SECONDS = 180


def require_full_install() -> None:
    if find_spec("heldout_api") is None:
        raise ServiceError(
            "This light install has no service of its own. Set HELDOUT_URL or --url to the address "
            "of one, or replace the install: `pip uninstall heldout-client && pip install .`"
        )


def open_listener(host: str, port: int) -> tuple[socket.socket, str]:
    """Return a listening socket and its URL. Port 0 selects any free port."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=1024)
    except OSError as error:
        raise ServiceError(
            f"Cannot listen on {host} port {port}: {error.strerror}. Try another --port or --host."
        ) from None
    # Accepted connections inherit this. Without it, each keep-alive response is delayed by 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    url_host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    url_host = f"[{url_host}]" if ":" in url_host else url_host
    return listener, f"http://{url_host}:{listener.getsockname()[1]}"


@contextmanager
def advertise_service(home: Path, url: str) -> Iterator[None]:
    """Publish `url` in `home`.

    It is valid only while this process holds the lock, so never stale.
    """
    from filelock import FileLock, Timeout

    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    url_file = home / "service.url"
    if url_file.exists() and not re.fullmatch(rb"(http://\S+:[0-9]+)?", url_file.read_bytes()):
        raise ServiceError(
            f"{url_file} was not written by Heldout. Move it, or set another HELDOUT_HOME."
        )
    lock = FileLock(home / "service.lock", timeout=0.5)
    with suppress(Timeout):
        lock.acquire()
        url_file.write_text(url)
    try:
        yield
    finally:
        lock.release()


def find_service_url() -> str | None:
    """Return HELDOUT_URL, or else the URL of the service that runs on this home directory."""
    if url := os.environ.get("HELDOUT_URL"):
        return url
    from filelock import FileLock, Timeout

    from heldout_core.settings import Settings

    if not ((home := Settings().home) / "service.url").exists():
        return None
    try:
        with FileLock(home / "service.lock", timeout=0):
            return None
    except Timeout:
        return (home / "service.url").read_text()


@contextmanager
def start_local_service(
    *arguments: str, environment: Mapping[str, str] | None = None
) -> Iterator[str]:
    """Start a private service and yield its URL once a worker is ready. It stops with the block."""
    with _start_service_process(["serve", "--no-advertise", *arguments], environment or {}) as url:
        deadline = time.monotonic() + START_TIMEOUT_SECONDS
        with closing(Connection(url)) as connection:
            while not connection.request_json("GET", "/health")["workers"]:
                if time.monotonic() > deadline:
                    raise ServiceError(
                        f"No worker became ready within {START_TIMEOUT_SECONDS} seconds. The "
                        "service's messages are above."
                    )
                time.sleep(0.1)
        yield url


def start_local_api() -> AbstractContextManager[str]:
    """Like `start_local_service` without workers, which suffices for reading and starts faster."""
    return _start_service_process(["api"], {})


@contextmanager
def _start_service_process(command: list[str], environment: Mapping[str, str]) -> Iterator[str]:
    require_full_install()
    process = processes.spawn_process(
        [*command, "--port", "0"], environment, stdout=subprocess.PIPE
    )
    try:
        assert process.stdout
        line = process.stdout.readline().decode()
        if not line.startswith(READY):
            raise ServiceError("The service did not start. Its messages are above.")
        yield line.removeprefix(READY).split()[0]
    finally:
        processes.stop_processes([process])
