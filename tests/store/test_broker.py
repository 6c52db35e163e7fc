"""A `rediss://` broker's certificate is verified."""

import subprocess

import pytest
import redis
from kombu import pools

from heldout_core.store.records import TaskRecord
from tests import support


@pytest.fixture(scope="module")
def tls_redis(tmp_path_factory):
    """A server with a self-signed certificate for 127.0.0.1: its port and that certificate."""
    directory, port = tmp_path_factory.mktemp("tls"), support.find_free_port()
    openssl_arguments = (
        "req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -subj /CN=test"
    )
    openssl_arguments += " -addext subjectAltName=IP:127.0.0.1"
    openssl = [support.require_program("openssl"), *openssl_arguments.split()]
    subprocess.run(openssl, cwd=directory, check=True, capture_output=True)
    options = f"--bind 127.0.0.1 --port 0 --tls-port {port} --tls-auth-clients no"
    options += " --tls-cert-file cert.pem --tls-key-file key.pem"
    command = [support.require_program("redis-server"), *options.split(), "--save", ""]
    with support.start_process(command, cwd=directory) as server:
        assert any("Ready to accept connections" in line for line in server.stdout)
        yield port, directory / "cert.pem"


@pytest.mark.parametrize(
    ("host", "has_ca_certificate", "is_accepted"),
    [("127.0.0.1", False, False), ("127.0.0.1", True, True), ("localhost", True, False)],
)
def test_messages_reach_only_a_verified_server(
    tls_redis, tmp_path, caplog, host, has_ca_certificate, is_accepted
):
    port, certificate = tls_redis
    url = f"rediss://{host}:{port}/0" + (
        f"?ssl_ca_certs={certificate}" if has_ca_certificate else ""
    )
    # kombu pools connections by address, whatever their TLS options.
    pools.reset()
    with support.open_backend(tmp_path, broker_url=url) as backend:
        backend.broker.publish([TaskRecord(queue="cpu")])
    with redis.Redis("127.0.0.1", port, ssl=True, ssl_ca_certs=str(certificate)) as client:
        assert client.delete("cpu") == is_accepted
    assert ("CERTIFICATE_VERIFY_FAILED" in caplog.text) != is_accepted
