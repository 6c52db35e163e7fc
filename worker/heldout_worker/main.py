"""Entry point of a Celery worker process, with warm-up and immediate shutdown."""

import logging
import os
import signal
import threading
import warnings
from collections.abc import Callable
from typing import Any, NoReturn

from celery import signals
from celery.exceptions import CPendingDeprecationWarning, SecurityWarning

from heldout_core.settings import Settings
from heldout_core.store.backend import Backend
from heldout_core.store.broker import TASK_NAME
from heldout_core.store.outages import retry_on_outage
from heldout_worker.machine import describe_machine
from heldout_worker.runner import Runner
from heldout_worker.warming import warm_up

SHUTDOWN_TIMEOUT_SECONDS = 5
logger = logging.getLogger(__name__)


def run_worker(
    settings: Settings, queue: str, worker_id: str, on_ready: Callable[[], None]
) -> NoReturn:
    """Process tasks until SIGINT or SIGTERM. The pool is solo, since torch is not fork-safe.

    Raises DeviceUnusable before the worker registers, so an unusable device is assigned no tasks.
    """
    device = "cuda" if queue == "gpu" else "cpu"
    backend = retry_on_outage(lambda: Backend(settings), 2 * settings.heartbeat_seconds)
    runner = Runner(backend, queue, device, worker_id)
    retry_on_outage(runner.requeue_own_tasks, settings.heartbeat_seconds)
    warm_up(device)
    describe_machine(device)
    on_ready()

    def handle_message() -> None:
        runner.drain_queue()

    def shutdown_and_exit(exit_code: int = 0) -> NoReturn:
        # Use a timeout, so that an unresponsive database cannot keep this process alive after its
        # parent has exited.
        shutdown_thread = threading.Thread(target=runner.shutdown)
        shutdown_thread.start()
        shutdown_thread.join(SHUTDOWN_TIMEOUT_SECONDS)
        os._exit(exit_code)

    def install_signal_handlers(**_: Any) -> None:
        # Celery's handlers would finish the current task first. Shutdown runs in a thread, because
        # the interrupted code may be inside a transaction that has to end.
        for signal_number in signal.SIGINT, signal.SIGTERM:
            signal.signal(
                signal_number, lambda *_: threading.Thread(target=shutdown_and_exit).start()
            )

    def preserve_log_handlers(**_: Any) -> None:
        """Celery replaces the log handlers unless its signal has a receiver."""

    def suppress_connection_loss_warning(**_: Any) -> None:
        # Celery warns that a task continues when the broker connection is lost, which is intended.
        warnings.filterwarnings("ignore", category=CPendingDeprecationWarning)

    # Celery warns against running as root because of pickled messages. Only JSON is accepted here.
    warnings.filterwarnings("ignore", category=SecurityWarning)
    celery = backend.broker.celery
    celery.task(name=TASK_NAME)(handle_message)
    signals.worker_ready.connect(install_signal_handlers)
    signals.worker_ready.connect(suppress_connection_loss_warning)
    signals.setup_logging.connect(preserve_log_handlers)
    # Not on `worker_ready`, which waits for the broker.
    runner.start_periodic_tasks()
    options = "--pool=solo --concurrency=1 --without-mingle --without-gossip --without-heartbeat"
    try:
        celery.start(["--quiet", "worker", f"--queues={queue}", *options.split()])
    except Exception:
        logger.exception("The worker stopped")
    finally:
        shutdown_and_exit(1)
