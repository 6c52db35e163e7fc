from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import numpy as np
import pandas as pd
import pytest

from heldout_core.errors import InvalidInput
from heldout_core.readers.options import ReadOptions
from heldout_core.services import datasets
from heldout_core.services.submission import submit_run
from heldout_core.studies.run_spec import RunSpec
from tests.support import BASELINES, drop_keys, make_classification_frame

SEEDS = count(1000)


@pytest.fixture
def frame():
    """A table with a unique seed, so that it has no ledger yet."""
    return make_classification_frame(seed=next(SEEDS))


def run_baselines(api, dataset, target="label", **split):
    return api.run({"dataset": dataset, "target": target, "split": split, "studies": BASELINES})


def run_and_get_test_usage(api, dataset, **split):
    evaluation = api.evaluate(run_baselines(api, dataset, **split)[0])
    return evaluation["prior_looks"], evaluation["previously_used"]


def test_ledger_matches_reordered_rows_in_another_format_after_deletion(api, frame):
    path, results = run_baselines(api, first := api.upload(frame))
    assert api.evaluate(path)["prior_looks"] == 0
    api.delete(path), api.delete(f"/v1/datasets/{first}")
    reuploaded = api.upload(
        frame.sample(frac=1, random_state=0).iloc[:, ::-1].to_parquet(index=False)
    )
    assert run_and_get_test_usage(api, reuploaded) == (1, 0)
    linear_rows = [
        run_results["studies"]["baselines"]["rows"][2]
        for run_results in (results, run_baselines(api, reuploaded)[1])
    ]
    assert drop_keys(linear_rows[0]) == pytest.approx(drop_keys(linear_rows[1]), abs=1e-4)
    assert run_and_get_test_usage(api, api.upload(make_classification_frame(seed=next(SEEDS)))) == (
        0,
        0,
    )
    ledger = api.get_json(f"/v1/datasets/{reuploaded}/ledger")
    assert ledger["looks"][0]["run_id"] == path.split("/")[-1]
    assert (len(ledger["looks"]), ledger["rows_tested"], ledger["rows_used"]) == (2, 45, 255)


def test_previously_used_fraction_is_computed_per_row(api, frame):
    def upload_with_test_rows(start, stop):
        split_labels = np.where(np.isin(np.arange(300), range(start, stop)), "test", "train")
        return api.upload(frame.assign(part=split_labels), parent=original)

    original = api.upload(frame)
    assert run_and_get_test_usage(api, upload_with_test_rows(0, 50), column="part") == (0, 0)
    assert run_and_get_test_usage(api, upload_with_test_rows(40, 80), column="part") == (1, 0.75)
    assert run_and_get_test_usage(api, upload_with_test_rows(200, 300), column="part") == (0, 1)


def test_different_split_seed_increases_previously_used(api, frame):
    run_baselines(api, dataset := api.upload(frame))
    prior_looks, used_fraction = run_and_get_test_usage(api, dataset, seed=1)
    assert (prior_looks, used_fraction) == (0, pytest.approx(0.85, abs=0.15))


@pytest.mark.parametrize(
    "transform",
    [
        lambda frame: frame[5:],
        lambda frame: pd.concat([frame, make_classification_frame(200, seed=next(SEEDS))]),
        lambda frame: frame.set_axis([*"vwxyz", "label"], axis=1),
        lambda frame: frame.to_csv(index=False, sep=";", float_format="%.15g").upper(),
    ],
    ids=["rows removed", "rows added", "columns renamed", "saved by a spreadsheet"],
)
def test_slightly_modified_table_keeps_its_ledger(api, frame, transform):
    run_and_get_test_usage(api, api.upload(frame))
    assert run_and_get_test_usage(api, api.upload(transform(frame)))[0] == 1


def test_unrelated_surveys_do_not_share_a_ledger(api):
    survey_values = np.random.default_rng(5).integers(3, size=(2, 400, 4))
    surveys = [
        api.upload(pd.DataFrame(cells, columns=[*"pqr", "label"])) for cells in survey_values
    ]
    assert [run_and_get_test_usage(api, survey) for survey in surveys] == [(0, 0), (0, 0)]


def test_edited_table_inherits_split_and_ledger_from_parent(api, frame):
    run_and_get_test_usage(api, parent := api.upload(frame))
    edited = pd.concat(
        [frame[20:], make_classification_frame(60, seed=next(SEEDS))], ignore_index=True
    )
    edited = edited.drop(columns="e").assign(a=np.exp(edited.a), extra=edited.a * edited.b)
    edited.loc[:30, "c"] = np.nan
    edited = edited.sample(frac=1, random_state=0)
    path, results = run_baselines(api, api.upload(edited, parent=parent))
    assert [finding["code"] for finding in results["findings"]] == [
        "split_carried_over",
        "missing_values",
    ]
    assert list(results["split"].values()) == pytest.approx([238, 51, 51], abs=8)
    evaluation = api.evaluate(path)
    assert (evaluation["prior_looks"], evaluation["previously_used"]) == (1, 0)
    assert run_and_get_test_usage(api, api.upload(edited)) == (2, 0)
    unrelated_file = {"file": ("t.csv", "x,y\n1,a\n2,b\n")}
    problem = api.post("/v1/datasets", files=unrelated_file, data={"parent": parent}).json()
    assert problem["errors"][0]["field"] == "parent"


def test_looks_are_counted_for_separate_test_dataset(api, frame):
    test_dataset = api.upload(make_classification_frame(50, seed=next(SEEDS)))
    assert run_and_get_test_usage(api, api.upload(frame), test_dataset=test_dataset) == (0, 0)
    assert run_and_get_test_usage(
        api, api.upload(make_classification_frame(seed=next(SEEDS))), test_dataset=test_dataset
    ) == (1, 0)


def test_max_looks_is_enforced_under_concurrent_requests_and_reupload(api, frame):
    dataset = api.upload(frame, max_looks=2)
    urls = [f"{run_baselines(api, dataset)[0]}/test-evaluation" for _ in range(8)]
    with ThreadPoolExecutor(8) as pool:
        responses = list(pool.map(api.post, urls))
    assert Counter(response.json().get("type") for response in responses) == {
        None: 2,
        "urn:heldout:looks-exhausted": 6,
    }
    accepted_urls = [
        url for url, response in zip(urls, responses, strict=True) if response.is_success
    ]
    assert sorted(api.wait_for_success(url)["prior_looks"] for url in accepted_urls) == [0, 1]
    path, _ = run_baselines(api, api.upload(frame[::-1], max_looks=9))
    assert api.post(f"{path}/test-evaluation").status_code == 409
    assert api.patch(f"/v1/datasets/{dataset}/ledger", json={"max_looks": 3}).is_success
    assert api.evaluate(path)["prior_looks"] == 2


def test_table_with_changed_columns_keeps_ledger_without_parent(api):
    def upload_and_get_test_usage(frame):
        spec = {"dataset": api.upload(frame), "target": "label", "studies": BASELINES}
        evaluation = api.evaluate(api.run(spec)[0])
        return evaluation["prior_looks"], evaluation["previously_used"]

    frame = make_classification_frame(seed=8101)
    assert upload_and_get_test_usage(frame) == (0, 0)
    assert upload_and_get_test_usage(frame.drop(columns="c").sample(frac=1, random_state=0)) == (
        1,
        0,
    )
    assert upload_and_get_test_usage(frame.assign(ratio=frame.a / frame.b, d=frame.d * 2)) == (2, 0)
    assert upload_and_get_test_usage(make_classification_frame(seed=8102)) == (0, 0)


@pytest.mark.parametrize("dropped_columns", [[], ["e"]])
def test_different_parent_preserves_looks_and_max_looks(api, frame, dropped_columns):
    run_and_get_test_usage(api, capped := api.upload(frame, max_looks=1))
    other = api.upload(
        make_classification_frame(seed=next(SEEDS)).assign(a=frame.a, label=frame.label)
    )
    path, _ = run_baselines(
        api, dataset := api.upload(frame.drop(columns=dropped_columns), parent=other)
    )
    assert api.post(f"{path}/test-evaluation").json()["type"].endswith("looks-exhausted")
    ledgers = [
        api.get_json(f"/v1/datasets/{dataset_id}/ledger") for dataset_id in (capped, other, dataset)
    ]
    assert [
        (len(ledger["looks"]), ledger["max_looks"], ledger["rows_tested"]) for ledger in ledgers
    ] == [(1, 1, 45)] * 3
    api.patch(f"/v1/datasets/{dataset}/ledger", json={"max_looks": None}).raise_for_status()
    evaluation = api.evaluate(path)
    assert (evaluation["prior_looks"], evaluation["previously_used"]) == (1, 0)


def test_concatenated_tables_have_all_looks_and_the_lower_cap(api, frame):
    other = make_classification_frame(seed=next(SEEDS))
    run_and_get_test_usage(api, api.upload(frame, max_looks=5))
    run_and_get_test_usage(api, api.upload(other, max_looks=2))
    ledger = api.get_json(f"/v1/datasets/{api.upload(pd.concat([frame, other]))}/ledger")
    assert (len(ledger["looks"]), ledger["max_looks"], ledger["rows_tested"]) == (2, 2, 90)


def test_verdict_of_an_unevaluated_run_counts_looks_at_its_test_rows(api, frame):
    def get_test_statement(path):
        return api.get_json(f"{path}/digest")["verdict"][-1]["text"]

    first, _ = run_baselines(api, dataset := api.upload(frame))
    assert "no model has been scored" in get_test_statement(first)
    run_and_get_test_usage(api, dataset)
    for path in first, run_baselines(api, dataset)[0]:
        assert "have had 1 look" in get_test_statement(path)
        assert "no model has been scored" not in api.get(f"{path}/report").text


def test_dataset_deleted_during_a_request_is_reported_as_unknown(backend, frame, monkeypatch):
    content = frame.to_csv(index=False).encode()
    for reader in "load_row_ids", "load_table":
        dataset = datasets.upload_dataset(backend, "t.csv", content, ReadOptions()).id
        read_file = getattr(backend.files, reader)

        def delete_and_read(dataset_id, read_file=read_file):
            datasets.delete_dataset(backend, dataset_id, datasets.LOCAL_CALLER)
            return read_file(dataset_id)

        monkeypatch.setattr(backend.files, reader, delete_and_read)
        with pytest.raises(InvalidInput, match="dataset: There is no data set"):
            submit_run(backend, RunSpec(dataset=dataset, target="label", studies=BASELINES))
        monkeypatch.undo()
