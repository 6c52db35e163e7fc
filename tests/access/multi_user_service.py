"""A service with token authentication, and helpers that call all of its routes."""

import os
from contextlib import ExitStack, contextmanager

from typer.testing import CliRunner

from heldout.cli import app
from heldout_core.access.accounts import create_tokens
from heldout_core.store.backend import DATABASE_FILE
from heldout_core.store.database import Database
from heldout_core.store.sqlite import build_url
from tests import support

LINEAR_STUDIES = [{"kind": "train", "model": {"family": "linear"}}]
LONG_RUNNING_MODEL = {"family": "mlp", "epochs": 10_000, "batch_size": 4, "patience": None}


class MultiUserService(ExitStack):
    def __init__(self, home, anonymous_api):
        super().__init__()
        self.home, self.anonymous_api, self.url = (
            home,
            anonymous_api,
            str(anonymous_api.base_url).rstrip("/"),
        )
        self.database = Database(build_url(home / DATABASE_FILE))
        self.callback(self.database.engine.dispose)

    def create_user(self, name, admin=False):
        return self.connect_with_token(create_tokens(self.database, [name], admin)[name])

    def connect_with_token(self, token):
        api = self.enter_context(support.Api(self.url))
        api.token, api.headers["Authorization"] = token, f"Bearer {token}"
        return api

    def run_command(self, *arguments, token="", expected_exit_code=0):
        env = support.build_environment(self.home, url=self.url, token=token)
        # Run in-process to avoid the import time. A value of None unsets the variable.
        result = CliRunner().invoke(
            app, [*map(str, arguments)], env=dict.fromkeys(os.environ) | env
        )
        assert result.exit_code == expected_exit_code, (result.output, result.exception)
        return result.stderr if expected_exit_code else result.stdout


@contextmanager
def start_api_only(home, *options, **settings):
    command = [support.HELDOUT, "api", "--port", "0", *options]
    with (
        support.start_process(command, support.build_environment(home, **settings)) as process,
        support.connect_api(process) as api,
        MultiUserService(home, api) as multi_user_service,
    ):
        api.get_json("/health")
        yield multi_user_service


def run_and_evaluate(api, spec):
    """Run and evaluate `spec`, and return the resulting ids by path parameter name."""
    path, _ = api.run({"studies": LINEAR_STUDIES} | spec)
    ids = {"dataset_id": spec["dataset"], "run_id": path.split("/")[-1]}
    return ids | {"model_id": api.evaluate(path)["champion"], "name": "test.finalists.csv"}


def list_operations(api):
    """Yield (method, path, operation) for every OpenAPI route and for the pages."""
    for path in "/", "/datasets/{dataset_id}", "/runs/{run_id}":
        yield "GET", path, {}
    for path, methods in api.get_json("/openapi.json")["paths"].items():
        yield from ((method.upper(), path, operation) for method, operation in methods.items())


def call_operation(api, method, path, operation, ids, **options):
    """Call a route with `ids` as path parameters and as query parameters of the same names."""
    query_parameters = [
        parameter
        for parameter in operation.get("parameters", ())
        if parameter["in"] == "query" and parameter["name"] in ids
    ]
    query = {
        parameter["name"]: [ids[parameter["name"]]]
        * (2 if parameter["schema"].get("type") == "array" else 1)
        for parameter in query_parameters
        if parameter["name"] != "name"
    }
    return api.request(method, path.format(**ids), params=query, **options)


def read_all_routes(api, ids):
    """Return the successful responses of all GET routes and run artifacts for `ids`, by path."""
    responses = [
        call_operation(api, *route, ids) for route in list_operations(api) if route[0] == "GET"
    ]
    files = api.get_json(f"/v1/runs/{ids['run_id']}/artifacts")
    responses += [api.get(file["url"]) for file in files if not file["name"].endswith(".png")]
    return {response.url.path: response for response in responses if response.is_success}
