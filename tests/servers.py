"""Real PostgreSQL and S3 servers on loopback, which tests can stop and start again."""

import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psycopg
import pytest

from heldout_core.store.blobs import Blobs
from heldout_core.store.outages import Outage
from tests.support import ROOT, find_free_port, require, wait_until


class Server:
    def __init__(self, command, is_ready, stop_signal, **options):
        self._command, self._options = [str(argument) for argument in command], options
        self._is_ready, self._stop_signal = is_ready, stop_signal

    def __enter__(self):
        output_options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self.process = subprocess.Popen(self._command, **output_options, **self._options)
        with ExitStack() as on_failure:
            on_failure.push(self)
            wait_until(lambda: self.process.poll() is not None or self._is_ready())
            assert self.process.poll() is None, f"{self._command[0]} did not start"
            on_failure.pop_all()
        return self

    def __exit__(self, *_):
        self.process.send_signal(self._stop_signal)
        self.process.wait()

    @contextmanager
    def stopped(self):
        self.__exit__()
        try:
            yield
        finally:
            self.__enter__()


@contextmanager
def start_postgres():
    # Debian keeps the server's programs off PATH.
    debian_paths = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    bin_directory = Path(
        require(shutil.which("initdb") or next(iter(debian_paths), None), "PostgreSQL")
    ).parent
    port, password = find_free_port(), secrets.token_hex()
    url = f"postgresql://heldout:{password}@127.0.0.1:{port}"

    def execute_statement(statement):
        with psycopg.connect(f"{url}/postgres", autocommit=True) as connection:
            return bool(connection.execute(statement))

    def is_ready():
        with suppress(psycopg.OperationalError):
            return execute_statement("SELECT 1")

    def create_database():
        execute_statement(f"CREATE DATABASE {(name := f'd{secrets.token_hex(6)}')}")
        return f"{url}/{name}"

    # PostgreSQL refuses to run as root, and another user cannot enter pytest's directories.
    with tempfile.TemporaryDirectory() as directory:
        options = {"cwd": directory}
        Path(directory, "password").write_text(password)
        if os.geteuid() == 0:
            options |= {"user": "nobody", "extra_groups": []}
            shutil.chown(directory, "nobody")
        initdb_arguments = (
            "-D data -U heldout --pwfile password -A password -E UTF8 --no-locale --no-sync"
        )
        subprocess.check_output([bin_directory / "initdb", *initdb_arguments.split()], **options)
        command = [
            bin_directory / "postgres",
            "-D",
            "data",
            "-h",
            "127.0.0.1",
            "-p",
            port,
            "-k",
            "",
        ]
        with Server([*command, "-F"], is_ready, signal.SIGINT, **options) as server:
            server.new_database = create_database
            yield server


@contextmanager
def start_s3(directory):
    """Start SeaweedFS, and set the environment so that S3 clients connect only to it."""
    weed_path = shutil.which("weed") or shutil.which("weed", path=ROOT / ".servers" / "bin")
    components = ("s3", "master", "volume", "filer")
    flags = [f"{component}.port{suffix}" for component in components for suffix in ("", ".grpc")]
    ports = dict(zip(flags, _find_free_ports(len(flags)), strict=True))
    command = [
        require(weed_path, "SeaweedFS"),
        "server",
        f"-dir={directory}",
        "-s3",
        "-s3.port.iceberg=0",
    ]
    command += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]
    command += ["-master.volumeSizeLimitMB=64", "-volume.max=100", "-volume.minFreeSpace=0"]
    command += [f"-{component}.localSocket={component}.sock" for component in ("s3", "filer")]
    command += [f"-{flag}={port}" for flag, port in ports.items()]

    def is_ready():
        with suppress(OSError, Outage):
            socket.create_connection(("127.0.0.1", ports["s3.port"])).close()
            (bucket := Blobs("s3://heldout")).create()
            bucket.write("ready", b"yes" * 1000)
            return True

    with pytest.MonkeyPatch.context() as patch:
        set_s3_environment(patch, ports["s3.port"])
        # As in docker-compose.yml.
        patch.setenv("WEED_JWT_FILER_SIGNING_KEY", secrets.token_hex())
        with Server(command, is_ready, signal.SIGKILL, cwd=directory) as server:
            server.new_prefix = lambda: f"s3://heldout/{secrets.token_hex(6)}"
            yield server
    for port in ports.values():
        for socket_file in Path("/tmp").glob(f"seaweedfs-*-grpc-{port}.sock"):
            socket_file.unlink()


def set_s3_environment(patch, port):
    """Point S3 clients at this port on loopback, with no other source of settings."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        patch.delenv(name)
    for name, value in {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": "heldout",
        "AWS_SECRET_ACCESS_KEY": secrets.token_hex(),
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "no_proxy": "127.0.0.1",
    }.items():
        patch.setenv(name, value)


def _find_free_ports(count):
    ports = set()
    while len(ports) < count:
        ports.add(find_free_port())
    return ports
