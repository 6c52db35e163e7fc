"""The compose file, as docker-compose reads it. No container is started."""

import os
import re
import shutil
import subprocess

import pytest
import yaml

from heldout_core.settings import Settings
from tests.support import ROOT, require_program

MINIMAL_ENVIRONMENT = {"PATH": os.environ["PATH"]}


@pytest.fixture
def load_services(tmp_path):
    def resolve_services():
        shutil.copy(ROOT / "docker-compose.yml", tmp_path)
        command = [
            require_program("docker-compose"),
            "--profile=gpu",
            "--profile=cluster",
            "config",
        ]
        output = subprocess.check_output(command, cwd=tmp_path, env=MINIMAL_ENVIRONMENT, text=True)
        return yaml.safe_load(output.replace("$$", "$"))["services"]

    return resolve_services


def test_default_configuration_has_no_secrets_and_binds_only_to_loopback(load_services):
    default_services = load_services()
    assert "ports" not in default_services["redis"]
    for service in default_services.values():
        assert all("127.0.0.1" in str(port) for port in service.get("ports", ()))
        variables = service.get("environment", {}).items()
        assert not any(value for name, value in variables if re.search("PASSWORD|SECRET", name))
    s3 = default_services["s3"]
    result = subprocess.run(s3["entrypoint"], env=s3["environment"], capture_output=True, text=True)
    assert (result.returncode > 0, "Set S3_SECRET" in result.stderr) == (True, True)
    assert "\nUSER heldout\n" in (ROOT / "Dockerfile").read_text()


def test_s3_server_gets_a_new_signing_key_at_each_start(load_services, tmp_path):
    (weed_stub := tmp_path / "weed").write_text('#!/bin/sh\necho "$1 $WEED_JWT_FILER_SIGNING_KEY"')
    weed_stub.chmod(0o700)
    s3 = load_services()["s3"]
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "AWS_SECRET_ACCESS_KEY": "secret"}
    command = [*s3["entrypoint"], *s3["command"]]
    outputs = {subprocess.check_output(command, env=environment, text=True) for _ in range(2)}
    assert [bool(re.fullmatch(r"server \S{44}\n", output)) for output in outputs] == [True, True]


def test_documented_env_file_gives_all_services_the_same_generated_secrets(load_services, tmp_path):
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/deployment.md").read_text(), re.S)
    [script] = (block for block in blocks if "> .env" in block)
    subprocess.run(["sh", "-ec", script], cwd=tmp_path, env=MINIMAL_ENVIRONMENT, check=True)
    assert (tmp_path / ".env").stat().st_mode & 0o077 == 0
    environments = {name: service.get("environment") for name, service in load_services().items()}
    assert environments["api"] == environments["worker"]
    password, secret = (
        environments["postgres"]["POSTGRES_PASSWORD"],
        environments["s3"]["AWS_SECRET_ACCESS_KEY"],
    )
    assert min(len(password), len(secret)) >= 32
    assert environments["api"]["AWS_SECRET_ACCESS_KEY"] == secret
    urls = {
        name: environments["api"][f"HELDOUT_{name.upper()}"]
        for name in ("database_url", "artifacts_url")
    }
    assert Settings(**urls).database_url == f"postgresql://heldout:{password}@postgres/heldout"
