"""Names and labels that contain HTML, formulas or paths are escaped in every output."""

import csv
import io
import re
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest

from heldout import Client
from heldout.output_directory import MANIFEST_FILE
from tests.access.multi_user_service import read_all_routes
from tests.support import make_classification_frame

HTML, FORMULA, PATH = '"><script>x()</script><img src=x onerror=x()>', "=SUM(A1)", "../../escaped"
COLUMNS = {"a": HTML, "b": FORMULA, "c": PATH, "d": r"$\frac{$ {{7*7}}", "label": f"@{HTML}"}
LABELS = {"class 0": HTML, "class 1": FORMULA, "class 2": f"-2+{PATH}\x1b[2J"}


class TagCollector(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.names, self.text = set(), ""
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        # Only a page's own script has the nonce.
        if "nonce" not in (attribute_names := {name for name, _ in attributes}):
            self.names |= {tag, *attribute_names}

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def user(multi_user_service):
    user, frame = (
        multi_user_service.create_user("hostile"),
        make_classification_frame(seed=95).replace(LABELS).rename(columns=COLUMNS),
    )
    user.file = {"file": (f"{PATH}{HTML}.csv", frame.to_csv(index=False))}
    dataset = user.post("/v1/datasets", files=user.file).json()["id"]
    names = PATH, f"{HTML}\r\nSet-Cookie: a=b", FORMULA
    studies = [{"kind": "train", "name": name, "model": {"family": "linear"}} for name in names]
    spec = {"dataset": dataset, "target": COLUMNS["label"], "name": HTML, "studies": studies}
    path, _ = user.run(spec)
    user.ids = {"dataset_id": dataset, "run_id": path.split("/")[-1], "name": "escaped.csv"}
    user.ids["model_id"] = user.evaluate(path)["champion"]
    return user


@pytest.fixture(scope="module")
def responses(user):
    responses_by_path, model_path = (
        read_all_routes(user, user.ids),
        f"/v1/models/{user.ids['model_id']}",
    )
    csv_responses = [
        user.get(f"{model_path}/{route}?format=csv")
        for route in ("coefficients", "validation-predictions")
    ]
    csv_responses.append(user.post(f"{model_path}/predictions?format=csv", files=user.file))
    return [
        *responses_by_path.values(),
        *(response.raise_for_status() for response in csv_responses),
    ]


def filter_by_media_type(responses, media_type):
    matches = [
        response for response in responses if media_type in response.headers.get("Content-Type", "")
    ]
    assert len(matches) > 1
    return matches


def test_html_pages_escape_user_text(responses):
    for response in filter_by_media_type(responses, "text/html"):
        tags = TagCollector(response.text)
        assert HTML in tags.text
        assert not tags.names & {"script", "img", "onerror"}


def test_svg_plots_escape_user_text(responses):
    plots = [
        ElementTree.fromstring(response.content)
        for response in filter_by_media_type(responses, "image/svg")
    ]
    assert any(FORMULA in "".join(plot.itertext()) for plot in plots)
    tags = {element.tag.rpartition("}")[2] for plot in plots for element in plot.iter()}
    assert not tags & {"script", "img", "a", "foreignObject"}


def test_csv_tables_escape_formulas(responses):
    readers = (
        csv.reader(io.StringIO(response.text))
        for response in filter_by_media_type(responses, "text/csv")
    )
    cells = {cell for rows in readers for row in rows for cell in row}
    assert f"'{FORMULA}" in cells
    assert not [cell for cell in cells if re.match(r"\s*(?!-[\d.e+-]+$)[=+@-]", cell)]


def test_headers_and_file_names_are_sanitized(multi_user_service, user, responses, tmp_path):
    for response in responses:
        assert "Set-Cookie" not in response.headers
        assert not re.search(r"[<>/\r\n]", response.headers.get("Content-Disposition", ""))
    with Client(multi_user_service.url, token=user.token) as client:
        output_directory = client.get_run(user.ids["run_id"]).save(tmp_path / "a" / "b").parent
    saved_paths = [
        path for path in tmp_path.rglob("*") if path.is_file() and path.name != MANIFEST_FILE
    ]
    assert {path.parent for path in saved_paths} == {output_directory}
    assert all(re.fullmatch(r"\w[\w.-]*", path.name) for path in saved_paths)
    assert {path.parent.name for path in multi_user_service.home.parent.rglob("escaped*")} <= {
        "exhibits",
        "b",
    }
