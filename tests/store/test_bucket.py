"""S3 responses that a healthy server does not give, from a scripted one on loopback."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from heldout_core.store.blobs import Blobs
from heldout_core.store.files import FileStore
from heldout_core.store.outages import AccessDenied, Outage
from tests.servers import set_s3_environment

RUN_ID = "0123456789abcdef"
LISTING = f"""<ListBucketResult><KeyCount>1</KeyCount><Contents>
<Key>runs/{RUN_ID}/sealed.safetensors</Key><Size>1</Size>
<LastModified>2026-01-01T00:00:00Z</LastModified></Contents></ListBucketResult>"""


class ScriptedHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def send_scripted_response(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        self.server.requests.append((self.command, body))
        status, content = self.server.get_response(self.command)
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content.encode())

    do_GET = do_HEAD = do_POST = do_PUT = send_scripted_response

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), ScriptedHandler) as server:
        server.requests = []
        set_s3_environment(monkeypatch, server.server_port)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("status", [429, 500, 503])
def test_transient_error_is_retried(server, status):
    statuses = {"PUT": [200, status], "GET": [200, status], "HEAD": [200]}
    server.get_response = lambda method: (statuses[method].pop(), "text" if method == "GET" else "")
    Blobs("s3://bucket").write("file", b"text")
    assert Blobs("s3://bucket").read("file") == b"text"
    assert statuses["PUT"] == statuses["GET"] == []


def test_persistent_server_error_is_an_outage(server):
    server.get_response = lambda method: (500, "")
    with pytest.raises(Outage, match="is unavailable"):
        Blobs("s3://bucket").write("file", b"content")


def test_denied_deletion_is_reported(server):
    denial = "<DeleteResult><Error><Key>k</Key><Code>AccessDenied</Code></Error></DeleteResult>"
    server.get_response = lambda method: (200, denial if method == "POST" else LISTING)
    with pytest.raises(AccessDenied, match="denied deleting its files"):
        FileStore(Blobs("s3://bucket")).delete_run(RUN_ID)


@pytest.mark.parametrize("region", ["eu-north-1", "us-east-1", None])
def test_bucket_is_created_in_the_configured_region(server, monkeypatch, region):
    if region:
        monkeypatch.setenv("AWS_DEFAULT_REGION", region)
    server.get_response = lambda method: (200 if method == "PUT" else 404, "")
    Blobs("s3://bucket/prefix").create()
    [body] = (body for method, body in server.requests if method == "PUT")
    assert "<LocationConstraint>eu-north-1<" in body if region == "eu-north-1" else not body
