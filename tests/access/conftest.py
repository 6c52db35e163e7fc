import pytest

from tests import support
from tests.access.multi_user_service import MultiUserService


@pytest.fixture(scope="session")
def multi_user_service(tmp_path_factory):
    """One service with token authentication. Each test creates its own users."""
    home = tmp_path_factory.mktemp("classroom")
    with support.start_service(home) as api, MultiUserService(home, api) as multi_user_service:
        multi_user_service.admin = multi_user_service.create_user("admin", admin=True)
        yield multi_user_service
