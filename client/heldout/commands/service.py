"""The commands that start a service. Imports are deferred, since importing torch takes seconds."""

import gc
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from heldout import launcher, processes
from heldout.commands import home
from heldout.errors import ServiceError
from heldout.workers import MISCONFIGURED, NO_DEVICE, list_visible_gpus, start_worker_pool
from heldout_core.errors import HeldoutError

if TYPE_CHECKING:
    from heldout_core.settings import Settings

app = typer.Typer()
app.add_typer(home.app)

Host = Annotated[str, typer.Option(help="The address to listen on.")]
Port = Annotated[int, typer.Option(min=0, max=65535, help="The port; 0 takes any free one.")]
Workers = Annotated[int | None, typer.Option(min=1, help="CPU workers. By default, one per core.")]


@app.command("serve", rich_help_panel="The service")
def start_service(
    host: Host = "127.0.0.1",
    port: Port = 8000,
    workers: Workers = None,
    advertise: Annotated[bool, typer.Option(hidden=True)] = True,
) -> None:
    """Start the API and warm workers. Ctrl-C stops them all."""
    with _set_up_service_process() as settings:
        listener, url = launcher.open_listener(host, port)
        with (
            launcher.advertise_service(settings.home, url) if advertise else nullcontext(),
            start_worker_pool(workers or _count_cores(), _list_gpus()),
        ):
            from heldout_api.server import run_api

            run_api(settings, listener, lambda: _announce_service(url))


@app.command("api", rich_help_panel="The service")
def start_api(host: Host = "127.0.0.1", port: Port = 8000) -> None:
    """Start the API alone."""
    with _set_up_service_process() as settings:
        from heldout_api.server import run_api

        listener, url = launcher.open_listener(host, port)
        run_api(settings, listener, lambda: _announce_service(url))


@app.command("worker", rich_help_panel="The service")
def start_workers(
    queue: Annotated[Literal["cpu", "gpu"], typer.Option(help="The task queue.")] = "cpu",
    workers: Workers = None,
) -> None:
    """Start workers alone: one per core, or one per GPU."""
    with _set_up_service_process():
        cpu_worker_count, gpus = (
            (workers or _count_cores(), []) if queue == "cpu" else (0, _list_gpus())
        )
        with start_worker_pool(cpu_worker_count, gpus) as supervisor:
            _enable_garbage_collection()
            supervisor.join()
        if queue == "cpu":
            raise ServiceError("No worker could start. Their messages are above.")
        raise ServiceError("No usable NVIDIA GPU was found. Use --queue cpu.")


@app.command("worker-process", hidden=True)
def run_worker_process(queue: str, worker_id: str) -> None:
    with _set_up_service_process() as settings:
        from heldout_worker.main import run_worker
        from heldout_worker.warming import DeviceUnusable

        try:
            run_worker(settings, queue, worker_id, _enable_garbage_collection)
        except DeviceUnusable as error:
            typer.echo(f"This GPU worker stops, and takes no tasks. {error}", err=True)
            raise typer.Exit(NO_DEVICE) from None
        except HeldoutError as error:
            typer.echo(error, err=True)
            raise typer.Exit(MISCONFIGURED) from None


@contextmanager
def _set_up_service_process() -> Iterator[Settings]:
    """Configure the process. SIGTERM and the parent's exit unwind the stack, like Ctrl-C."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    processes.exit_with_parent()
    # Imports create about a million long-lived objects, and collecting during them is slow.
    gc.disable()
    # There is one worker per core, so more threads would oversubscribe the CPU.
    for library in "OMP", "MKL", "OPENBLAS":
        os.environ[f"{library}_NUM_THREADS"] = "1"
    with home.load_settings() as settings, suppress(KeyboardInterrupt):
        yield settings


def _enable_garbage_collection() -> None:
    gc.freeze()
    # Plots and wide tables allocate many objects that stay alive, so collect less often.
    gc.set_threshold(20_000)
    gc.enable()


def _announce_service(url: str) -> None:
    """Called once the stores are open, so that a service that cannot start prints no URL."""
    _enable_garbage_collection()
    print(f"{launcher.READY} {url} (Swagger UI: {url}/docs)", flush=True)


def _count_cores() -> int:
    from joblib import cpu_count

    return int(cpu_count())


def _list_gpus() -> list[str]:
    return list_visible_gpus(os.environ.get("CUDA_VISIBLE_DEVICES"))
