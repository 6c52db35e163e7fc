"""Previews, reading a kept file again, and finding runs by their file and target."""

import pytest

from heldout import Client, Refused
from tests.support import BASELINES, make_classification_frame

CSV = "zip;day;size;label\n1001;02/01/2024;1,5;a\n\n1002;25/01/2024;;b\n1003;03/02/2024;7;a\n"


@pytest.fixture(scope="module")
def user(multi_user_service):
    return multi_user_service.create_user("previewer")


@pytest.fixture
def client(multi_user_service, user):
    with Client(multi_user_service.url, token=user.token) as client:
        yield client


def test_preview_has_parsed_values(multi_user_service, user, client):
    preview = client.preview(dataset_id := user.upload(CSV))
    assert preview["columns"] == ["zip", "day", "size", "label"]
    assert [row["cells"][1] for row in preview["rows"]] == [
        "2024-01-02",
        "2024-01-25",
        "2024-02-03",
    ]
    assert preview["rows"][1]["cells"] == ["1002", "2024-01-25", None, "b"]
    assert "2024-01-25" in multi_user_service.run_command("preview", dataset_id, token=user.token)


def test_preview_omits_rows_that_a_run_or_a_share_has_sealed(multi_user_service, user):
    def list_row_numbers(api, dataset_id):
        return [row["row"] for row in api.get_json(f"/v1/datasets/{dataset_id}/preview")["rows"]]

    frame = make_classification_frame(seed=161).assign(part=["test", "train", "validation"] * 100)
    terms = {"target": "label", "split": {"column": "part"}}
    expected = [number for number in range(1, 16) if number % 3 != 1]
    dataset_id = user.upload(frame)
    assert list_row_numbers(user, dataset_id) == [*range(1, 11)]
    user.start({"dataset": dataset_id, "studies": BASELINES} | terms)
    assert list_row_numbers(user, dataset_id) == expected
    assert list_row_numbers(user, user.upload(frame[frame.columns[::-1]])) == expected

    admin = multi_user_service.admin
    path = f"/v1/datasets/{(shared_id := admin.upload(frame, keep_file='true'))}"
    admin.put(f"{path}/share", json=terms | {"users": ["previewer"]}).raise_for_status()
    assert list_row_numbers(admin, shared_id) == expected
    assert user.get(f"{path}/preview").status_code == 403
    assert user.post(f"{path}/rereads", json={}).status_code == 403
    assert user.get_json(path)["read_options"] is None
    for is_shared in True, False:
        items = user.get_json(f"/v1/datasets?shared={is_shared}")["items"]
        assert (shared_id in [item["id"] for item in items]) == is_shared


def test_reread_equals_an_upload_with_those_options(user, client):
    options = {"types": {"zip": "category"}, "missing": ["7"]}
    kept_id = user.upload(CSV, keep_file="true")
    reread = client.reread(kept_id, **options)
    uploaded_id = user.upload(CSV, types='{"zip": "category"}', missing='["7"]')
    uploaded = user.get_json(f"/v1/datasets/{uploaded_id}")
    for name in "name", "columns", "reading", "fingerprint":
        assert reread[name] == uploaded[name]
    assert (reread["columns"][0]["type"], reread["read_options"]) == ("category", options)
    assert reread["stored_bytes"] == uploaded["stored_bytes"] + len(CSV)
    assert client.reread(kept_id, **options)["id"] == reread["id"]
    with pytest.raises(Refused, match="keep_file"):
        client.reread(uploaded_id)


def test_runs_are_found_by_file_name_and_target(multi_user_service, user, client):
    frame = make_classification_frame(seed=162).rename(columns={"label": "churned"})
    file = {"file": ("Ärzte.csv", frame.to_csv(index=False))}
    spec = {"dataset": user.post("/v1/datasets", files=file).json()["id"], "target": "churned"}
    unnamed, named = (
        client.submit(spec | {"studies": BASELINES, "name": name}) for name in (None, "second")
    )
    client.delete_dataset(spec["dataset"])
    for text in "ärzte", "CHURN":
        runs = client.runs(name=text)
        assert runs.id.tolist() == [named["id"], unnamed["id"]]
        assert runs.name.tolist() == ["second", "Ärzte.csv"]
    listing = multi_user_service.run_command("list", "--name", "ärzte", token=user.token)
    assert listing.count("Ärzte.csv") == 2
