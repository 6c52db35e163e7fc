"""Supervision of a pool of worker processes."""

import logging
import os
import secrets
import shutil
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import distribution

from heldout import processes

RESTART_CHECK_SECONDS = 1.0
NO_DEVICE, MISCONFIGURED = 3, 4
"""Worker exit codes for which a restart would not help."""
WORKER_ENVIRONMENT = {
    # glibc would return each large array to the kernel, causing page faults on the next allocation.
    "MALLOC_MMAP_THRESHOLD_": str(32 * 2**20),
    "MALLOC_TRIM_THRESHOLD_": str(128 * 2**20),
}
logger = logging.getLogger(__name__)


def list_visible_gpus(visible_devices: str | None) -> list[str]:
    """List the devices in CUDA_VISIBLE_DEVICES, or else all GPUs, without importing torch."""
    if visible_devices is not None:
        return [device for device in visible_devices.split(",") if device and device != "-1"]
    if not (executable := shutil.which("nvidia-smi")):
        return []
    command = [executable, "--query-gpu=uuid", "--format=csv,noheader"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    return result.stdout.split() if result.returncode == 0 else []


def get_openmp_environment() -> dict[str, str]:
    """On macOS, make LightGBM and scikit-learn load torch's OpenMP runtime.

    Each would load its own `libomp.dylib`, and two in one process crash once threads start. The
    dynamic loader looks a library's file name up in DYLD_LIBRARY_PATH before any other location.
    """
    if sys.platform == "darwin":
        torch_libraries = str(distribution("torch").locate_file("torch/lib"))
        search_path = filter(None, [torch_libraries, os.environ.get("DYLD_LIBRARY_PATH")])
        return {"DYLD_LIBRARY_PATH": os.pathsep.join(search_path)}
    return {}


@contextmanager
def start_worker_pool(cpu_worker_count: int, gpus: list[str]) -> Iterator[threading.Thread]:
    """Start one process per CPU worker and per GPU.

    Yields the supervisor thread, which ends once every worker has failed permanently.
    """
    assignments = [("cpu", "")] * cpu_worker_count + [("gpu", gpu) for gpu in gpus]
    worker_arguments = [(*assignment, secrets.token_hex(8)) for assignment in assignments]
    stop_event = threading.Event()

    def start_worker(queue: str, gpu: str, worker_id: str) -> processes.Process:
        environment = WORKER_ENVIRONMENT | get_openmp_environment() | {"CUDA_VISIBLE_DEVICES": gpu}
        return processes.spawn_process(["worker-process", queue, worker_id], environment)

    def restart_exited_workers() -> None:
        while not stop_event.wait(RESTART_CHECK_SECONDS):
            if all(worker.poll() in (NO_DEVICE, MISCONFIGURED) for worker in workers):
                return
            for index, worker in enumerate(workers):
                if worker.poll() not in (None, NO_DEVICE, MISCONFIGURED):
                    logger.warning("A worker ended with status %d; restarting", worker.poll())
                    processes.stop_processes([worker])
                    try:
                        workers[index] = start_worker(*worker_arguments[index])
                    except OSError as error:
                        # The memory shortage that killed the worker may persist.
                        logger.warning("The worker could not be restarted yet: %s", error)

    workers = [start_worker(*arguments) for arguments in worker_arguments]
    supervisor = threading.Thread(target=restart_exited_workers, daemon=True)
    supervisor.start()
    try:
        yield supervisor
    finally:
        stop_event.set()
        supervisor.join()
        processes.stop_processes(workers)
