"""Listing runs when many are stored. The stored runs are copies of one real run's record."""

import sys
from contextlib import closing
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from sqlalchemy import insert, select

from benchmarks.load import create_http_client, make_small_csv, run_and_evaluate, time_get_request
from heldout.launcher import start_local_service
from heldout_core.settings import Settings
from heldout_core.store.backend import Backend
from heldout_core.store.records import RunRecord, generate_id

SMALL_RUN_COUNT, READ_COUNT = 100, 50
PAGES = ("/v1/runs", "/", "/v1/runs?state=succeeded", "/v1/runs?target=label")


def insert_run_copies(backend: Backend, copy_count: int) -> None:
    with backend.database.begin_write_session() as session:
        run = dict(session.execute(select(RunRecord.__table__).limit(1)).mappings().one())
        copies = [
            run | {"id": generate_id(), "created_at": run["created_at"] - index}
            for index in range(copy_count)
        ]
        session.execute(insert(RunRecord.__table__), copies)


def main(large_run_count: int = 10_000) -> None:
    with (
        TemporaryDirectory() as home,
        start_local_service(environment={"HELDOUT_HOME": home}) as url,
        closing(Backend(Settings(home=Path(home)))) as backend,
        create_http_client(url) as http,
    ):
        run_and_evaluate(http, make_small_csv(0))
        times = []
        for copy_count in SMALL_RUN_COUNT - 1, large_run_count - SMALL_RUN_COUNT:
            insert_run_copies(backend, copy_count)
            times.append(
                [median(time_get_request(http, page) for _ in range(READ_COUNT)) for page in PAGES]
            )
    print(
        "\nThe first page of runs, "
        f"with {SMALL_RUN_COUNT} and {large_run_count:,} stored (medians of {READ_COUNT} reads)"
    )
    for page, small_seconds, large_seconds in zip(PAGES, *times, strict=True):
        print(
            f"  {page:26}{small_seconds * 1000:6.1f} ms "
            f"{large_seconds * 1000:6.1f} ms  {large_seconds / small_seconds:.2f}x"
        )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
