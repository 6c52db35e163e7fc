import os
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
import yaml

from heldout.processes import CHILD_PROCESS_VARIABLE
from heldout.workers import get_openmp_environment
from heldout_core.store.records import WorkerRecord
from tests import support
from tests.support import BASELINES, HELDOUT, ROOT, drop_keys, wait_for_exit, wait_until

LONG_STUDY = {"kind": "train", "model": {"family": "mlp", "epochs": 400, "patience": None}}


def test_sigint_stops_all_processes_and_restart_preserves_state(tmp_path):
    with support.start_service(tmp_path) as api:
        assert {connection.laddr.ip for connection in api.process.net_connections("tcp")} == {
            "127.0.0.1"
        }
        path, results = api.run({"dataset": "iris", "studies": BASELINES})
        evaluation = api.evaluate(path)
        interrupted = api.start({"dataset": "digits", "studies": [LONG_STUDY]})
        wait_until(lambda: api.get_json(interrupted)["state"] == "running")
        process_tree = [api.process, *api.process.children(recursive=True)]
        api.process.send_signal(signal.SIGINT)
        assert wait_for_exit(process_tree)
    with support.start_service(tmp_path) as api:
        assert api.post(f"{path}/test-evaluation").status_code == 409
        assert api.get_json(f"{path}/test-evaluation") == evaluation
        assert api.get_json(f"{path}/results") == results
        api.wait_for_success(interrupted)
        assert api.get_json("/health") == {"status": "ok", "workers": 1}


def test_killed_worker_is_replaced_and_killed_launcher_leaves_no_orphans(tmp_path, api):
    spec = {"dataset": "digits", "studies": [LONG_STUDY]}
    # The lease does not expire during the test, so the replacement worker must requeue the task.
    with support.start_service(tmp_path, lease_seconds=3600) as service:
        path = service.start(spec)
        wait_until(lambda: service.get_json(path)["state"] == "running")
        [worker] = support.list_workers(service.process)
        worker.kill()
        _, expected = api.run(spec)
        service.wait_for_success(path)
        assert drop_keys(service.get_json(f"{path}/results")) == drop_keys(expected)
        descendants = service.process.children(recursive=True)
        service.process.kill()
        assert wait_for_exit(descendants)


def test_api_starts_without_importing_torch():
    code = "import sys, heldout.cli, heldout_api.server; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_services_on_one_home_share_runs_and_finish_them_after_one_exits(api):
    with support.start_service(api.process.environ()["HELDOUT_HOME"]) as second:
        wait_until(lambda: api.get_json("/health")["workers"] == 3)
        spec = {
            "dataset": second.upload(support.make_classification_frame(seed=8201)),
            "target": "label",
        }
        path, results = second.run(spec | {"studies": BASELINES})
        assert api.get_json(f"{path}/results") == results
        api.evaluate(path)
        assert second.post(f"{path}/test-evaluation").status_code == 409
        unfinished = second.start(spec)
    api.wait_for_success(unfinished)
    assert api.get_json("/health")["workers"] == 2


def get_compose_command(name):
    program, *arguments = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"][
        name
    ]["command"]
    assert program == "heldout"
    # Replace the container's address and port with loopback and a free port.
    return [
        HELDOUT,
        *({"0.0.0.0": "127.0.0.1", "8000": "0"}.get(argument, argument) for argument in arguments),
    ]


def test_compose_commands_finish_runs_after_redis_loses_its_queue(tmp_path):
    port = support.find_free_port()
    with ExitStack() as processes:
        with support.start_redis(tmp_path, port) as url:
            env = support.build_environment(tmp_path, broker_url=url)
            server = processes.enter_context(support.start_process(get_compose_command("api"), env))
            api = support.connect_api(server)
            processes.callback(api.close)
            lost_message_run = api.start({"dataset": "wine"})
            assert api.get_json("/health")["workers"] == 0
        unsent_message_run = api.start({"dataset": "iris", "studies": BASELINES})
        with (
            support.start_redis(tmp_path, port),
            support.start_process(get_compose_command("worker"), env),
        ):
            api.wait_for_success(lost_message_run)
            api.wait_for_success(unsent_message_run)
            assert api.evaluate(lost_message_run)["rows"][0]["test_accuracy"] > 0.8


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
@pytest.mark.parametrize("visible_devices", ["", "0"])
def test_gpu_worker_without_usable_gpu_reports_cause_and_does_not_register(
    tmp_path, visible_devices
):
    env = support.build_environment(tmp_path) | {"CUDA_VISIBLE_DEVICES": visible_devices}
    result = subprocess.run(
        get_compose_command("gpu-worker"), env=env, capture_output=True, text=True
    )
    assert result.returncode == 1
    assert "No usable NVIDIA GPU" in result.stderr
    assert ("Training a network on device='cuda' failed: " in result.stderr) == bool(
        visible_devices
    )
    with support.open_backend(tmp_path) as backend:
        assert support.read_records(backend, WorkerRecord) == []


def test_spawned_process_exits_with_parent_and_detaches_standard_input():
    program = """
import os, time
from heldout.processes import exit_with_parent
exit_with_parent()
print(os.path.samestat(os.fstat(0), os.stat(os.devnull)), flush=True)
time.sleep(60)
"""
    command, environment = (
        [sys.executable, "-c", program],
        {**os.environ, CHILD_PROCESS_VARIABLE: "1"},
    )
    with support.start_process(command, environment, stdin=subprocess.PIPE) as child:
        assert child.stdout.readline() == "True\n"
        child.stdin.close()
        assert child.wait(20) == -signal.SIGTERM


def test_workers_on_macos_search_the_libraries_of_torch_first(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setenv("DYLD_LIBRARY_PATH", "inherited")
    search_path = get_openmp_environment()["DYLD_LIBRARY_PATH"].split(os.pathsep)
    assert search_path == [str(Path(torch.__file__).with_name("lib")), "inherited"]
