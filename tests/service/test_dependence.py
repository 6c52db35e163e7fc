"""The dependence check with the ledger and shares, in process."""

import pandas as pd
import pytest
from sqlalchemy import update

from heldout_core.access.accounts import Caller, create_tokens
from heldout_core.data.quick_model import CrossValidation
from heldout_core.readers.options import ReadOptions
from heldout_core.services import datasets, reports
from heldout_core.services.sharing import ShareTerms, share_dataset
from heldout_core.services.submission import submit_run
from heldout_core.store.records import RunRecord, ShareRecord, SplitRecord
from heldout_core.studies.run_spec import RunSpec
from tests import support

TEACHER, STUDENT = Caller("teacher", is_admin=True), Caller("student")
FRAME = support.make_subject_frame()
INDEPENDENT = {"adjacent_rows": "independent"}


def upload(backend, frame):
    content = frame.to_csv(index=False).encode()
    return datasets.upload_dataset(backend, "t.csv", content, ReadOptions(), caller=TEACHER).id


def submit(backend, dataset, caller=TEACHER, **fields):
    spec = RunSpec(dataset=dataset, target="label", studies=support.BASELINES, **fields)
    return support.read_records(backend, RunRecord, id=submit_run(backend, spec, caller))[0]


def get_findings(run):
    return {finding["code"]: finding for finding in run.preparation["findings"]}


def update_records(backend, record_class, **values):
    with backend.database.begin_write_session() as session:
        session.execute(update(record_class).values(**values))


def forbid_experiments(monkeypatch):
    monkeypatch.setattr(CrossValidation, "predict", lambda *_: pytest.fail("a model was fitted"))


def test_verdict_has_both_scores_and_the_spec_that_shuffles(backend):
    run = submit(backend, upload(backend, FRAME))
    with backend.database.begin_read_session() as session:
        verdict = reports.load_digest(session, backend.files, run).verdict
    finding = get_findings(run)["split_by_order"]
    text = " ".join(statement.text for statement in verdict)
    for score in finding["shuffled_cv_score"], finding["blocked_cv_score"]:
        assert f"{score:.2f}" in text
    assert '"adjacent_rows": "independent"' in text
    assert run.spec["split"]["adjacent_rows"] == "together"


@pytest.mark.parametrize(
    "frame",
    [FRAME, FRAME.assign(label=(support.SUBJECT_INDICES < 20) * 1), FRAME.sort_values("a")],
    ids=["dependent", "sorted by class", "sorted by a feature"],
)
def test_same_rows_in_any_order_get_the_same_split_without_another_check(
    backend, frame, monkeypatch
):
    first = submit(backend, upload(backend, frame))
    forbid_experiments(monkeypatch)
    for reupload in frame, frame[::-1], frame.sample(frac=1, random_state=0):
        assert submit(backend, upload(backend, reupload)).split_digest == first.split_digest


def test_unlabelled_rows_do_not_hide_earlier_splits(backend):
    frame = FRAME.assign(label=FRAME.label.mask(FRAME.index % 4 == 0))
    first = submit(backend, upload(backend, frame), split=INDEPENDENT)
    update_records(backend, SplitRecord, dependence_check=None)
    for reupload in frame, frame[::-1]:
        assert submit(backend, upload(backend, reupload)).split_digest == first.split_digest


def test_stored_stem_is_not_applied_to_a_column_that_became_numeric(backend):
    files = [f"P{subject}_{row}.png" for row, subject in enumerate(support.SUBJECT_INDICES)]
    frame = FRAME.assign(file=files).sample(frac=1, random_state=0)
    assert submit(backend, upload(backend, frame)).spec["split"]["group_stem"] == 1
    recoded_frame = frame.assign(file=support.SUBJECT_INDICES[frame.index])
    split = submit(backend, upload(backend, recoded_frame)).spec["split"]
    assert (split["group"], split["group_stem"]) == ("file", None)


def test_check_is_not_repeated_with_a_test_dataset(backend, monkeypatch):
    dataset, split = upload(backend, FRAME[:400]), {"test_dataset": upload(backend, FRAME[400:])}
    first = submit(backend, dataset, split=split)
    forbid_experiments(monkeypatch)
    assert get_findings(submit(backend, dataset, split=split)) == get_findings(first)
    assert "split_by_order" in get_findings(first)


def test_split_of_format_1_is_kept_and_reported_as_flattering(backend, monkeypatch):
    dataset = upload(backend, FRAME)
    shuffled_run = submit(backend, dataset, split=INDEPENDENT)
    update_records(backend, SplitRecord, dependence_check=None)
    run = submit(backend, dataset)
    finding = get_findings(run)["dependent_rows"]
    assert run.split_digest == shuffled_run.split_digest
    assert finding["shuffled_cv_score"] > finding["blocked_cv_score"] + 0.3
    forbid_experiments(monkeypatch)
    assert get_findings(submit(backend, dataset))["dependent_rows"] == finding
    assert "split_by_order" in get_findings(
        submit(backend, dataset, split=finding["spec"]["split"])
    )


def test_panel_that_format_1_split_by_group_and_time_keeps_its_split(backend):
    rows = pd.RangeIndex(600)
    dataset = upload(backend, FRAME.assign(shop_id=rows % 20, year=1990 + rows // 20))
    run_by_both = submit(backend, dataset, split={"group": "shop_id"})
    update_records(backend, SplitRecord, dependence_check=None)
    assert submit(backend, dataset).split_digest == run_by_both.split_digest


@pytest.mark.parametrize("is_format_1", [False, True])
def test_share_keeps_its_split_and_discloses_no_score(backend, is_format_1, monkeypatch):
    create_tokens(backend.database, [STUDENT.name])
    dataset = upload(backend, FRAME)
    terms = ShareTerms(target="label", split=INDEPENDENT if is_format_1 else {})
    share_dataset(backend, dataset, terms, TEACHER)
    [share] = support.read_records(backend, ShareRecord)
    assert share.split.pop("adjacent_rows") == ("independent" if is_format_1 else "together")
    if is_format_1:
        update_records(backend, ShareRecord, split=share.split)
    forbid_experiments(monkeypatch)
    assert list(get_findings(submit(backend, dataset, STUDENT))) == ["shared_split"]
    share_dataset(backend, dataset, ShareTerms(target="label", split={"seed": 42}), TEACHER)
    assert submit(backend, dataset, STUDENT).split_digest == share.split_digest
