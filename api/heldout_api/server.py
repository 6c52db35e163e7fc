"""Serving the API."""

import socket
import sys
from collections.abc import Callable

import pyarrow
import uvicorn

from heldout_api.app import create_app
from heldout_api.authentication import is_loopback
from heldout_core.access.accounts import CREATE_TOKEN_HINT, has_accounts
from heldout_core.parallel import cpu_count
from heldout_core.settings import Settings
from heldout_core.store.backend import Backend


def run_api(settings: Settings, listener: socket.socket, on_ready: Callable[[], None]) -> None:
    """Serve requests on `listener` until SIGINT or SIGTERM."""
    backend, address = Backend(settings), listener.getsockname()[0]
    exposed = not is_loopback(address)
    if exposed and not has_accounts(backend.database):
        print(f"On {address}, every call needs a token. {CREATE_TOKEN_HINT}", file=sys.stderr)
    # Arrow's default is OMP_NUM_THREADS, which is set to 1 for the workers.
    pyarrow.set_cpu_count(cpu_count())
    app = create_app(backend, exposed, lambda: server.should_exit)
    on_ready()
    config = uvicorn.Config(
        app, log_config=None, log_level="warning", ws="none", timeout_graceful_shutdown=3
    )
    server: uvicorn.Server = uvicorn.Server(config)
    server.run([listener])
