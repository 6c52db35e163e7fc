"""The server's time for each page, on a small and a large table with a standard run.

python -m benchmarks.pages [LARGE_ROW_COUNT]
"""

import sys
from statistics import median

from benchmarks.load import create_http_client, time_get_request
from benchmarks.service import start_warm_service
from benchmarks.shapes import Shape

SMALL_SHAPE = Shape(1000, 10, 2)
LARGE_COLUMN_COUNT, READ_COUNT = 30, 20


def main(large_row_count: int = 1_000_000) -> None:
    with start_warm_service("iris") as client, create_http_client(client.url) as http:
        for shape in SMALL_SHAPE, Shape(large_row_count, LARGE_COLUMN_COUNT, 2):
            run = client.run(shape.make_frame(), "y", progress=False)
            run.evaluate()
            paths = {
                "start page": "/",
                "preview": f"/datasets/{run.status()['spec']['dataset']}",
                "run": f"/runs/{run.id}",
                "report": f"/v1/runs/{run.id}/report",
            }
            print(f"\nPages for {shape}: the first read, and the median of {READ_COUNT} more")
            for name, path in paths.items():
                first, *others = (time_get_request(http, path) for _ in range(READ_COUNT + 1))
                kilobytes = len(http.get(path).content) / 1000
                print(
                    f"  {name:11}{first * 1000:7.0f} ms{median(others) * 1000:7.0f} ms"
                    f"{kilobytes:7.0f} kB"
                )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
