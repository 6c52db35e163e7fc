import os
import signal

import pytest
import torch
from hypothesis import settings
from threadpoolctl import threadpool_limits

from heldout_core import parallel
from tests import servers, support
from tests.browser import launch_chromium

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
threadpool_limits(1)
torch.set_num_threads(1)
# A shell's background job ignores Ctrl-C, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def restore_environment():
    """A reader pool sets PYTHONSAFEPATH, which would hide the working directory from scripts."""
    yield
    os.environ.pop("PYTHONSAFEPATH", None)


@pytest.fixture(scope="session")
def api(tmp_path_factory):
    """A service with default settings and two workers."""
    with support.start_service(tmp_path_factory.mktemp("home"), workers=2) as api:
        yield api


@pytest.fixture(scope="session")
def api_on_redis(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    with (
        support.start_redis(home, support.find_free_port()) as url,
        support.start_service(home, workers=2, broker_url=url) as api,
    ):
        yield api


@pytest.fixture(params=["api", "api_on_redis"])
def any_api(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def backend(tmp_path):
    with support.open_backend(tmp_path) as backend:
        yield backend


@pytest.fixture(scope="session")
def postgres():
    with servers.start_postgres() as server:
        yield server


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    with servers.start_s3(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture(params=["sqlite", "postgres"])
def any_backend(request, tmp_path):
    server = request.param == "postgres" and request.getfixturevalue("postgres")
    with support.open_backend(
        tmp_path, database_url=server.new_database() if server else None
    ) as backend:
        yield backend


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as browser:
        yield browser


@pytest.fixture
def many_threads(monkeypatch):
    """Force three threads, regardless of the input size and the core count."""
    monkeypatch.setattr(parallel, "MIN_CELLS_PER_THREAD", 1)
    monkeypatch.setattr(parallel, "cpu_count", lambda: 3)
    with parallel.set_thread_count(3):
        yield
