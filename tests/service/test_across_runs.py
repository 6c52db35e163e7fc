"""Models of several runs on one split: their paired comparison, and one evaluation of them."""

import numpy as np
import pytest
from scipy import stats

from heldout_core.access.accounts import Caller
from heldout_core.errors import Conflict, InvalidInput, NotTested
from heldout_core.evaluation.metrics import compute_row_losses
from heldout_core.readers.options import ReadOptions
from heldout_core.services import datasets, models, runs
from heldout_core.services.comparison import build_comparison
from heldout_core.services.evaluations import EvaluationRequest, request_evaluation
from heldout_core.services.model_comparison import compare_models
from heldout_core.services.submission import submit_run
from heldout_core.serving import inputs
from heldout_core.serving.predictions import predict
from heldout_core.store.records import LookRecord
from heldout_core.studies.run_spec import RunSpec
from tests.in_process import InProcessRun
from tests.support import drain_queue, make_classification_frame, read_records

LINEAR_STUDIES = [{"kind": "train", "model": {"family": "linear"}}]
FRAME = make_classification_frame(600, classes=2)


def start_run(backend, frame=FRAME, **fields):
    run = InProcessRun.from_frame(backend, frame, **{"studies": LINEAR_STUDIES} | fields)
    run.model_id = run.load_inputs().leader_ids[0]
    return run


def compute_losses(backend, model_id):
    fit, store = models.open_model(backend, model_id)
    predictions = store.load_predictions(fit)
    return compute_row_losses(predictions.outputs, predictions.labels)


def test_difference_has_the_interval_of_a_paired_t_test(backend):
    first, second = start_run(backend), start_run(backend, features=["b", "a"])
    comparison = compare_models(backend, [first.model_id, second.model_id])
    losses = [compute_losses(backend, run.model_id) for run in (first, second)]
    expected = stats.ttest_rel(*losses).confidence_interval()
    [difference] = comparison.differences
    assert difference["validation_loss"] == pytest.approx(np.mean(losses[0] - losses[1]))
    actual = difference["validation_loss_low"], difference["validation_loss_high"]
    assert actual == pytest.approx(expected, abs=0.15 * (expected.high - expected.low))
    assert build_comparison(backend, [first.id, second.id]).paired == comparison


def test_bagged_model_is_compared_on_the_rows_that_both_models_held_out(backend):
    search = [{"kind": "search", "families": ["linear"], "search_budget": 1}]
    bagged, single = start_run(backend, studies=search), start_run(backend)
    comparison = compare_models(backend, [bagged.model_id, single.model_id])
    partition = bagged.load_inputs().models[bagged.model_id][1].validation_partition
    assert comparison.row_count == partition.row_count
    expected_loss = partition.metrics["validation_loss"]
    assert comparison.rows[0]["validation_loss"] == pytest.approx(expected_loss)
    assert "differ from those in its run" in comparison.notes[0]


@pytest.mark.parametrize("refit", [False, True])
def test_finalists_of_two_runs_are_one_look_and_score_as_in_their_own_runs(backend, refit):
    host, other = start_run(backend, features=["e"]), start_run(backend)
    with pytest.raises(NotTested):
        models.load_tested_export(backend, other.model_id)
    evaluation = host.evaluate(models=[host.model_id, other.model_id], refit=refit)
    assert evaluation["finalists"] == [other.model_id, host.model_id]
    assert [look.run_id for look in read_records(backend, LookRecord)] == [host.id]
    assert f"from run {other.id}" in host.load_digest().verdict[0].text
    assert "1 look from other runs" in other.load_digest().verdict[-1].text
    # The two fits have one key, and each export has its own run's features.
    for run, expected_columns in (host, ["e"]), (other, [*"abcde"]):
        export = models.load_tested_export(backend, run.model_id)
        feature_schema = export.predictor.feature_schema
        assert list(feature_schema.columns) == expected_columns
        rows = inputs.parse_rows(feature_schema, FRAME[:3].to_dict("records"))
        assert len(predict(export, rows).predictions) == 3

    with pytest.raises(InvalidInput, match=rf"run '{host.id}' has tested .* refit="):
        other.evaluate(refit=not refit)
    with pytest.raises(InvalidInput, match=r"threshold=0\.5"):
        other.evaluate(refit=refit, threshold={"value": 0.2})
    own_evaluation = other.evaluate(refit=refit)
    assert own_evaluation["prior_looks"] == 1
    assert own_evaluation["rows"][0] == evaluation["rows"][0]


def test_run_of_a_finalist_can_be_deleted_only_after_the_evaluation(backend):
    host, other = start_run(backend, features=["e"]), start_run(backend)
    request_evaluation(backend, host.id, EvaluationRequest(models=[other.model_id]))
    with pytest.raises(Conflict, match="is a finalist"):
        runs.delete_run(backend, other.id)
    drain_queue(backend)
    with pytest.raises(Conflict, match="is a finalist"):
        models.delete_model(backend, other.model_id)
    digest = host.load_digest()
    runs.delete_run(backend, other.id)
    assert host.load_digest() == digest


def test_leak_in_the_other_run_is_noted(backend):
    frame = FRAME.assign(hint=FRAME.label.str[-1].astype(int) + FRAME.a / 1000)
    host, other = start_run(backend, frame, exclude=["hint"]), start_run(backend, frame)
    assert "given away by hint" in host.evaluate(models=[other.model_id])["notes"][-1]


@pytest.mark.parametrize(
    ("fields", "difference"),
    [
        ({"split": {"seed": 7}}, "splits"),
        ({"weight": "w"}, "row weights"),
        ({"positive": "class 0"}, "positive classes"),
    ],
)
def test_runs_on_other_rows_are_refused_and_spend_no_look(backend, fields, difference):
    frame = FRAME.assign(w=FRAME.index % 3)
    host = start_run(backend, frame, positive="class 1")
    other = start_run(backend, frame, **{"positive": "class 1"} | fields)
    model_ids = [host.model_id, other.model_id]
    with pytest.raises(InvalidInput, match=f"have different {difference}"):
        compare_models(backend, model_ids)
    with pytest.raises(InvalidInput, match=f"have different {difference}"):
        host.evaluate(models=model_ids)
    assert build_comparison(backend, [host.id, other.id]).paired is None
    assert not read_records(backend, LookRecord)


def test_edited_table_is_comparable_unless_its_labels_changed(backend):
    host = start_run(backend, positive="class 1")
    parent = host.load_inputs().spec["dataset"]

    def run_on_edit(frame):
        content = frame.to_csv(index=False).encode()
        dataset = datasets.upload_dataset(backend, "t.csv", content, ReadOptions(), parent)
        spec = {"dataset": dataset.id, "target": "label", "studies": LINEAR_STUDIES}
        return InProcessRun(backend, spec | {"positive": "class 1"}).load_inputs().leader_ids[0]

    relabelled_id = run_on_edit(FRAME.assign(label=FRAME.label.mask(FRAME.index < 9, "class 0")))
    with pytest.raises(InvalidInput, match="different target values"):
        host.evaluate(models=[relabelled_id])
    model_id = run_on_edit(FRAME.assign(product=FRAME.a * FRAME.b).sample(frac=1, random_state=0))
    rows = host.evaluate(models=[host.model_id, model_id])["rows"]
    assert rows[0]["test_accuracy"] == pytest.approx(rows[1]["test_accuracy"], abs=0.1)


def test_model_of_another_user_is_unknown(backend):
    spec = RunSpec(dataset="iris", studies=LINEAR_STUDIES)
    run_ids = [submit_run(backend, spec, Caller(name, is_admin=False)) for name in ("ann", "bob")]
    drain_queue(backend)
    with backend.database.begin_read_session() as session:
        [model_id] = models.load_finished_fits(session, run_ids[1])
    with pytest.raises(InvalidInput, match="is not in this run or another of your runs"):
        request_evaluation(backend, run_ids[0], EvaluationRequest(models=[model_id]))
