"""Every limit is enforced by a service with a memory cap, within the request timeout."""

import gzip
import http.client
import io
import json
import zipfile
import zlib

import numpy as np
import openpyxl
import pandas as pd
import psutil
import pytest

from heldout_core import limits
from tests import support
from tests.access.multi_user_service import start_api_only
from tests.support import ROOT

MEMORY_HEADROOM_BYTES, TIMEOUT_SECONDS = 768 * 2**20, 30
BLOCK = b"1,2\n" * 2**20
BLOCKS_IN_4_GIB = 1023


@pytest.fixture(scope="module")
def memory_limited_api(tmp_path_factory):
    support.require(hasattr(psutil, "RLIMIT_DATA"), "a cap on another process's memory")
    home = tmp_path_factory.mktemp("capped")
    with start_api_only(home, reader_megabytes=1024) as multi_user_service:
        api, api.timeout = multi_user_service.anonymous_api, TIMEOUT_SECONDS
        # This starts the reader, which has its own cap and would inherit the API's.
        api.upload(support.make_classification_frame())
        api.process.rlimit(
            psutil.RLIMIT_DATA, (api.process.memory_info().data + MEMORY_HEADROOM_BYTES,) * 2
        )
        yield api


def make_zip_bomb(declared_bytes=None):
    compressor = zlib.compressobj(wbits=-15)
    block = compressor.compress(BLOCK) + compressor.flush(zlib.Z_FULL_FLUSH)
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("t.csv", block * BLOCKS_IN_4_GIB + compressor.flush())
        [member] = archive.infolist()
        member.compress_type = zipfile.ZIP_DEFLATED
        member.file_size = declared_bytes or len(BLOCK) * BLOCKS_IN_4_GIB
    return file.getvalue()


def make_npz(image_shape, labels):
    np.savez_compressed(file := io.BytesIO(), x=np.zeros(image_shape, dtype=np.uint8), y=labels)
    return file.getvalue()


def make_parquet_over_row_limit():
    return pd.DataFrame(np.zeros((limits.ROWS + 1, 2), dtype=bool), columns=[*"ab"]).to_parquet()


def make_wide_csv(column_count, block_count):
    header = ",".join(f"c{index}" for index in range(column_count)).encode() + b"\n"
    return (
        gzip.compress(header)
        + gzip.compress((b"," * (column_count - 1) + b"1\n") * 100) * block_count
    )


def make_sparse_sheet():
    sheet = (workbook := openpyxl.Workbook()).active
    sheet["A1"] = sheet["Z1000000"] = 1
    workbook.save(file := io.BytesIO())
    return file.getvalue()


def make_zip_over_table_limit():
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for index in range(limits.ZIP_TABLES + 1):
            archive.writestr(f"{index}.csv", "a,b\n1,2\n")
    return file.getvalue()


FILES = {
    "gzip bomb": (lambda: gzip.compress(BLOCK) * BLOCKS_IN_4_GIB, "unpacks to more"),
    "zip bomb": (make_zip_bomb, "unpacks to more"),
    "zip bomb that lies": (lambda: make_zip_bomb(1000), "not a readable zip"),
    "CSV rows": (lambda: gzip.compress(BLOCK) * 10, "limit is 10,000,000"),
    "JSON rows": (lambda: gzip.compress(b'{"a":1}\n' * 2**20) * 10, "limits are 10,000,000"),
    "Parquet rows": (make_parquet_over_row_limit, "limit is 10,000,000"),
    "columns": (lambda: make_wide_csv(limits.COLUMNS + 1, 1), "limit is 20,000"),
    "cells": (lambda: make_wide_csv(1000, 3201), "320,000,000 cells"),
    "cells of a sheet": (make_sparse_sheet, "20,000,000 cells"),
    "tables in a zip": (make_zip_over_table_limit, "member"),
    "pixels": (lambda: make_npz((2, 2000, 2000), [0, 1]), "of 20,000"),
    "classes of images": (lambda: make_npz((1001, 2, 2), np.arange(1001)), "limit is 1,000"),
}


@pytest.mark.parametrize("case", FILES)
def test_file_over_limit_is_rejected(memory_limited_api, case):
    make_content, expected_message = FILES[case]
    response = memory_limited_api.post("/v1/datasets", files={"file": ("t", make_content())})
    assert (response.status_code, expected_message in response.text) == (422, True), response.text


def test_oversized_upload_is_rejected_before_body_is_sent(memory_limited_api):
    connection = http.client.HTTPConnection(
        "127.0.0.1", memory_limited_api.base_url.port, timeout=TIMEOUT_SECONDS
    )
    headers = {"Content-Type": "multipart/form-data; boundary=b"}
    connection.request(
        "POST", "/v1/datasets", b"--b", headers | {"Content-Length": str(limits.UPLOAD_BYTES + 1)}
    )
    with connection.getresponse() as response:
        assert (response.status, b"3,072 MiB" in response.read()) == (413, True)
    connection.close()


def test_prediction_body_over_limit_is_rejected(memory_limited_api):
    blocks = (BLOCK for _ in range(limits.ROWS_BYTES // len(BLOCK) + 1))
    assert memory_limited_api.post("/v1/models/any/predictions", content=blocks).status_code == 413


def make_study_spec(kind, model, **fields):
    return {"studies": [{"kind": kind, "model": model, **fields}]}


LINEAR, MLP = {"family": "linear"}, {"family": "mlp"}
LARGE_MLP = MLP | {"hidden": [4000, 4000]}
C_GRID = {"C": list(range(1, 501))}
SPECS = {
    "size": ({"exclude": ["x" * limits.SPEC_BYTES]}, "256 KiB"),
    "nesting": (
        make_study_spec("sweep", LINEAR, grid={"C": json.loads("[" * 99 + "]" * 99)}),
        "nest 16",
    ),
    "studies": ({"studies": [{"kind": "baselines"}] * 31}, "at most 30"),
    "grid": (make_study_spec("sweep", LINEAR, grid=C_GRID | {"degree": [1, 2]}), "limit is 500"),
    "fits": (
        make_study_spec("sweep", LINEAR, grid=C_GRID, folds=10, repeats=100),
        "may have 5,000",
    ),
    "terms": (make_study_spec("train", LINEAR | {"degree": 3}), "limit is 20,000"),
    "parameters": (make_study_spec("train", MLP | {"hidden": [9000] * 2}), "limit is 20,000,000"),
    "checkpoints": (
        make_study_spec("train", LARGE_MLP | {"checkpoints": True}),
        "100,000,000 stored",
    ),
    "stored": (
        make_study_spec("train", LARGE_MLP, folds=10, repeats=20),
        "may store 2,000,000,000",
    ),
    "epochs": (make_study_spec("train", MLP | {"epochs": 10_001}), "10000"),
    "updates": (make_study_spec("train", MLP | {"updates": 10**7 + 1}), "10000000"),
}


@pytest.mark.parametrize("case", SPECS)
def test_spec_over_limit_is_rejected(memory_limited_api, case):
    spec, expected_message = SPECS[case]
    response = memory_limited_api.post("/v1/runs", json={"dataset": "digits"} | spec)
    assert (response.status_code in (413, 422), expected_message in response.text) == (
        True,
        True,
    ), response.text


def test_run_over_class_cell_or_memory_limit_is_rejected(memory_limited_api):
    frame = pd.DataFrame(np.random.default_rng(0).integers(0, 99, (30_000, 9))).add_prefix("c")
    dataset = memory_limited_api.upload(frame.assign(many=np.arange(len(frame)) % 1001))
    full_batch = MLP | {"hidden": [10_000, 10] * 8, "batch_size": len(frame)}
    for spec, expected_message in (
        ({"target": "many", "task": "classification"}, "limit is 1,000"),
        ({"target": "c0", **make_study_spec("train", LINEAR | {"degree": 7})}, "200,000,000 cells"),
        (
            {"target": "c0", **make_study_spec("train", full_batch)},
            "memory, and the limit is 8 GiB",
        ),
    ):
        assert (
            expected_message
            in memory_limited_api.post("/v1/runs", json={"dataset": dataset} | spec).text
        )


def test_too_many_finalists_are_rejected(memory_limited_api):
    response = memory_limited_api.post("/v1/runs/any/test-evaluation", json={"models": [*"abcdef"]})
    assert (response.status_code, "at most 5" in response.text) == (422, True)


def test_documentation_states_every_limit():
    documentation = (ROOT / "docs/limits.md").read_text()
    for name, value in vars(limits).items():
        if name.isupper():
            units = {"KiB": 2**10, "MiB": 2**20, "GiB": 2**30}
            formatted_values = [
                f"{value:,}",
                *(f"{value / size:g} {unit}" for unit, size in units.items()),
            ]
            row = next(line for line in documentation.splitlines() if f"`{name}`" in line)
            assert any(f"| {formatted_value} |" in row for formatted_value in formatted_values), (
                name
            )
