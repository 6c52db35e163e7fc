"""Files are read outside the API process, under limits on memory and time."""

import io
import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from heldout_api.uploads import ReaderQueue
from heldout_core import limits
from heldout_core.access.accounts import LOCAL_CALLER
from heldout_core.errors import InvalidInput, Unavailable
from heldout_core.readers.options import NO_OPTIONS
from heldout_core.services import uploads
from heldout_core.services.idempotency import skip_recording
from heldout_core.store.records import DatasetRecord
from tests import support
from tests.access import reader_functions
from tests.access.multi_user_service import start_api_only

CSV = support.make_classification_frame(40).to_csv(index=False).encode()


def open_pool(backend, **settings):
    return closing(ReaderQueue(backend.settings.model_copy(update=settings)).pool)


def get_reader_pid(pool):
    return pool.call(reader_functions.reverse_content, io.BytesIO())


def test_reader_is_reused_and_transfers_several_chunks(backend):
    content, output = np.random.default_rng(0).bytes(3 * 2**20 + 1), io.BytesIO()
    with open_pool(backend) as pool:
        pid = pool.call(reader_functions.reverse_content, io.BytesIO(content), output)
        assert output.getvalue() == content[::-1]
        assert get_reader_pid(pool) == pid != os.getpid()
    assert not psutil.pid_exists(pid)


@pytest.mark.parametrize(
    ("function", "settings", "expected_message"),
    [
        (reader_functions.block_forever, {"reader_seconds": 0.1}, "more than 0.1 seconds"),
        (reader_functions.allocate_and_block, {"reader_megabytes": 256}, "256 MiB of memory"),
        (reader_functions.fail_allocation, {}, "more memory than the service has"),
        (reader_functions.exit_with_error, {}, "crashed with status 70"),
        (reader_functions.quote_content, {}, r"^file: x{5000}\.\.\.$"),
    ],
)
def test_reader_failure_names_its_cause(backend, function, settings, expected_message):
    with (
        open_pool(backend, **settings) as pool,
        pytest.raises(InvalidInput, match=expected_message),
    ):
        pool.call(function, io.BytesIO(b"x" * 2**20))


def store_with_wrapper(backend, pool, wrapper):
    readers = SimpleNamespace(
        call=lambda function, file: pool.call(partial(wrapper, function), file)
    )
    upload = uploads.Upload(LOCAL_CALLER, "t.csv", NO_OPTIONS)
    return uploads.store_upload(backend, readers, upload, io.BytesIO(CSV), "", skip_recording)


def test_killed_reader_stores_either_nothing_or_the_whole_dataset(backend):
    with open_pool(backend) as pool:
        with pytest.raises(Unavailable, match="was killed"):
            store_with_wrapper(backend, pool, reader_functions.kill_after_saving_files)
        assert support.read_records(backend, DatasetRecord) == []
        assert backend.files.blobs.list_names("datasets") == []
        dataset_id = store_with_wrapper(backend, pool, reader_functions.kill_after_commit)
    assert len(backend.files.load_table(dataset_id).frame) == 40


def test_busy_reader_blocks_no_other_call_and_stops_with_the_pool(backend, tmp_path):
    pid_file = tmp_path / "pid"
    with ThreadPoolExecutor(1) as executor:
        with open_pool(backend) as pool:
            blocked_call = executor.submit(
                pool.call, reader_functions.report_pid_and_block, io.BytesIO(bytes(pid_file))
            )
            busy_pid = support.wait_until(lambda: pid_file.exists() and pid_file.read_text())
            assert get_reader_pid(pool) != int(busy_pid)
        assert isinstance(blocked_call.exception(), Unavailable)


def get_peak_bytes(process):
    return (
        int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) * 1024
    )


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_api_stays_small_for_any_upload_and_readers_exit_with_it(tmp_path):
    ragged_lines = "".join(f'{{"k{index}": 1}}\n' for index in range(9000)).encode()
    long_name = b"x" * limits.DESCRIPTION_BYTES
    with start_api_only(tmp_path, reader_megabytes=256) as service:
        api = service.anonymous_api
        api.upload(CSV)
        baseline_bytes = get_peak_bytes(api.process)
        for files, expected_status in (
            ([("file", ("t", ragged_lines))], 422),
            ([("file", ("t", b"\0" * 150 * 2**20))], 422),
            ([("file", ("t", b'{"a": 1, "%s": 2}\n' % long_name * 3))], 422),
            ([("file", ("t", b"\0" * 2**19))] * 300, 400),
        ):
            response = api.post("/v1/datasets", files=files)
            assert response.status_code == expected_status, response.text[:500]
        api.upload(CSV)
        assert get_peak_bytes(api.process) - baseline_bytes < 50e6
        assert len(list((tmp_path / "artifacts/datasets").iterdir())) == 2
        descendants = api.process.children(recursive=True)
        api.process.kill()
        assert descendants
        assert support.wait_for_exit(descendants)
