import resource
import socket
import time

import numpy as np
import pytest

from heldout_core.store.blobs import Blobs
from heldout_core.store.checkpoints import RunCheckpointStore
from heldout_core.store.files import FileStore
from heldout_core.store.outages import Outage

RUN_ID = "0123456789abcdef"


@pytest.fixture(params=["folder", "s3"])
def url(request, tmp_path):
    return request.getfixturevalue("s3").new_prefix() if request.param == "s3" else str(tmp_path)


def test_writes_and_deletions_are_immediately_visible_to_other_clients(url):
    writer, reader = Blobs(url), Blobs(url)
    assert (reader.list_names("runs"), reader.list_files("runs")) == ([], {})
    for path in "runs/a/x", "runs/a/deep/y", "runs/ab/x":
        writer.write(path, b"old")
        writer.write(path, path.encode())
        assert reader.read(path) == path.encode()
    assert sorted(reader.list_names("runs")) == ["a", "ab"]
    assert reader.count_bytes("runs/a") == len("runs/a/x") + len("runs/a/deep/y")
    assert reader.count_bytes("runs/absent") == 0
    assert reader.list_files("runs/a/x") == {"runs/a/x": pytest.approx(time.time(), abs=600)}
    for _ in range(2):
        writer.delete_files(["runs/a/x", "runs/a/deep/y"], "runs/a")
    assert list(reader.list_files("runs")) == ["runs/ab/x"]
    assert reader.list_names("runs") == ["ab"] or url.startswith("s3://")
    with pytest.raises(FileNotFoundError):
        reader.read("runs/a/x")


def test_checkpoint_store_accepts_any_name(url):
    checkpoint_store, name = RunCheckpointStore(FileStore(Blobs(url)), RUN_ID), "../a [stack]*"
    assert checkpoint_store.load(name) is None
    checkpoint_store.save(name, {"weights": np.eye(2)})
    assert checkpoint_store.load(name)["weights"].tolist() == [[1, 0], [0, 1]]
    assert [path.rpartition("/")[0] for path in Blobs(url).list_files("runs")] == [
        f"runs/{RUN_ID}/checkpoints"
    ]
    checkpoint_store.delete(name)
    assert checkpoint_store.load(name) is None


def test_failed_write_keeps_old_file_and_leaves_no_partial_file(tmp_path):
    blobs, original_limits = Blobs(str(tmp_path)), resource.getrlimit(resource.RLIMIT_FSIZE)
    blobs.write("runs/a/x", b"old")
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, original_limits[1]))
    try:
        with pytest.raises(Outage):
            blobs.write("runs/a/x", bytes(2**21))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)
    assert (list(blobs.list_files("")), blobs.read("runs/a/x")) == (["runs/a/x"], b"old")


def test_full_disk_raises_outage_and_checkpoint_is_skipped(tmp_path):
    blobs = Blobs(str(tmp_path), spare_bytes=2**60)
    with pytest.raises(Outage, match=r"disk is full\. Delete runs"):
        blobs.write("runs/a/x", b"new")
    RunCheckpointStore(FileStore(blobs), RUN_ID, pytest.fail).save("stack", {"weights": np.eye(2)})
    assert blobs.list_files("") == {}


def test_denied_or_unreachable_bucket_raises_outage(s3, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(Outage, match="denied access"):
        Blobs(s3.new_prefix()).write("x", b"new")
    with socket.socket() as non_listening_socket:
        non_listening_socket.bind(("127.0.0.1", 0))
        monkeypatch.setenv(
            "AWS_ENDPOINT_URL", f"http://127.0.0.1:{non_listening_socket.getsockname()[1]}"
        )
        with pytest.raises(Outage, match="is unavailable"):
            Blobs(s3.new_prefix()).read("x")
