import hashlib
import io
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from heldout_core.data.catalog import CATALOG, PublishedZip
from heldout_core.errors import Unavailable
from heldout_core.settings import Settings

ARFF_TEXT = "@relation t\n@attribute x real\n@attribute y {a,b}\n@data\n1,a\n2,b\n"


@pytest.fixture
def archive_server():
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as zip_file:
        zip_file.writestr("Folder/readme.txt", "Beans.")
        zip_file.writestr("Folder/t.arff", ARFF_TEXT)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.request_count += 1
            self.send_response(server.status)
            self.send_header("Content-Length", str(server.length or len(server.content)))
            self.end_headers()
            self.wfile.write(server.content)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.content = archive.getvalue()
        server.status = 200
        server.length = 0
        server.request_count = 0
        url = f"http://127.0.0.1:{server.server_port}/t.zip"
        server.load = PublishedZip("t", "t.arff", url, hashlib.sha256(server.content).hexdigest())
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_concurrent_loads_download_once(archive_server, tmp_path):
    with ThreadPoolExecutor(4) as pool:
        tables = list(pool.map(archive_server.load, [Settings(home=tmp_path, datasets="")] * 6))
    assert [table.frame["y"].tolist() for table in tables] == [["a", "b"]] * 6
    assert archive_server.request_count == 1


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"content": b"something else"}, "checksum"),
        ({"status": 404}, "request failed"),
        ({"length": 10_000}, "request failed"),
    ],
)
def test_failed_download_leaves_no_file_and_can_be_retried(archive_server, tmp_path, fault, cause):
    settings = Settings(home=tmp_path, datasets="")
    original_values = {name: getattr(archive_server, name) for name in fault}
    vars(archive_server).update(fault)
    with pytest.raises(Unavailable, match=f"{cause}.*HELDOUT_DATASETS"):
        archive_server.load(settings)
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and path.stat().st_size]
    vars(archive_server).update(original_values)
    assert len(archive_server.load(settings).frame) == 2


def test_dataset_directory_takes_precedence_over_download(archive_server, tmp_path):
    (tmp_path / "second/t").mkdir(parents=True)
    (tmp_path / "second/t/t.arff").write_text(ARFF_TEXT + "3,a\n")
    settings = Settings(home=tmp_path, datasets=f"{tmp_path / 'first'}:{tmp_path / 'second'}")
    assert len(archive_server.load(settings).frame) == 3
    assert archive_server.request_count == 0


@pytest.mark.parametrize(
    ("name", "shape", "class_count"),
    [
        ("iris", (150, 5), 3),
        ("wine", (178, 14), 3),
        ("breast-cancer", (569, 31), 2),
        ("diabetes", (442, 11), 214),
        ("digits", (1797, 65), 10),
    ],
)
def test_scikit_learn_datasets_have_the_expected_shapes(name, shape, class_count):
    table = CATALOG[name].load(Settings()).frame
    assert (table.shape, table[CATALOG[name].target].nunique()) == (shape, class_count)
