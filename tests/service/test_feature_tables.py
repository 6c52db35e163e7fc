"""The rows that are handed out for external models, and the evaluation of their predictions."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

from heldout_core.access.accounts import LOCAL_CALLER, Caller, create_tokens
from heldout_core.errors import Conflict, Forbidden, InvalidInput
from heldout_core.fitting.predictions import Predictions
from heldout_core.readers.options import ReadOptions
from heldout_core.services import datasets, models, sharing
from heldout_core.services.feature_tables import load_feature_tables
from heldout_core.services.submission import submit_run
from heldout_core.services.uploaded_models import store_uploaded_model
from heldout_core.store.records import LookRecord, RunRecord
from heldout_core.studies.run_spec import RunSpec
from tests.in_process import InProcessRun
from tests.support import BASELINES, make_classification_frame, read_records


def make_typed_frame():
    generator = np.random.default_rng(0)
    frame = make_classification_frame(classes=2).round(6)
    return frame.assign(
        b=frame.b.mask(frame.index % 9 == 0),
        city=[f"rare {row}" if row % 6 == 0 else f"city {row % 4}" for row in frame.index],
        is_member=generator.random(300) < 0.5,
        day=pd.Timestamp("2024-01-01") + pd.to_timedelta(generator.integers(10**7, size=300), "s"),
        weight=generator.integers(3, size=300),
    )


@pytest.mark.parametrize("fields", [{"exclude": ["weight"]}, {"weight": "weight"}])
def test_tables_have_the_cells_of_the_file_after_its_deletion(backend, fields):
    frame = make_typed_frame()
    run = InProcessRun.from_frame(backend, frame, studies=BASELINES, split={"time": None}, **fields)
    datasets.delete_dataset(backend, run.load_inputs().spec["dataset"], LOCAL_CALLER)
    tables = load_feature_tables(backend, run.id)

    kept = frame[frame.weight > 0] if "weight" in fields else frame
    expected = kept.drop(columns=["label", "weight"]).astype({"day": "datetime64[us]"})
    unsealed = expected.loc[tables.row_numbers - 1]
    pd.testing.assert_frame_equal(tables.unsealed, unsealed.reset_index(drop=True))
    pd.testing.assert_frame_equal(
        tables.sealed.sort_values("a", ignore_index=True),
        expected.drop(unsealed.index).sort_values("a", ignore_index=True),
    )
    stored_values = backend.files.load_sealed_rows(run.id).values[:, 0]
    assert not np.array_equal(tables.sealed.a, stored_values)
    assert np.array_equal(tables.keys.restore_sealed_order(tables.sealed.a.array), stored_values)
    pd.testing.assert_frame_equal(load_feature_tables(backend, run.id).sealed, tables.sealed)


@pytest.mark.parametrize("class_count", [2, 3])
def test_stored_predictions_get_the_test_score_of_fitting_by_hand(backend, class_count):
    frame = make_classification_frame(classes=class_count).round(6)
    run = InProcessRun.from_frame(backend, frame, studies=BASELINES)
    tables = load_feature_tables(backend, run.id)
    rows, [record] = tables.rows, read_records(backend, RunRecord)
    estimator = LogisticRegression().fit(tables.unsealed.iloc[rows.train], rows.labels[rows.train])
    outputs = estimator.predict_proba(tables.unsealed.iloc[rows.validation])
    sealed_outputs = tables.keys.restore_sealed_order(estimator.predict_proba(tables.sealed))
    model_id = store_uploaded_model(
        backend, record, "mine", Predictions(rows, rows.validation, outputs), sealed_outputs
    )
    assert model_id not in run.load_inputs().leader_ids
    with pytest.raises(InvalidInput, match="cannot refit"):
        run.evaluate(models=[model_id], refit=True)
    assert not read_records(backend, LookRecord)

    evaluation = run.evaluate(models=[model_id, *run.load_inputs().leader_ids])
    test = frame.drop(tables.row_numbers - 1)
    expected_loss = log_loss(test.label, estimator.predict_proba(test.drop(columns="label")))
    assert evaluation["champion"] == model_id
    assert evaluation["rows"][0]["test_loss"] == pytest.approx(expected_loss)
    assert [row.get("made_outside") for row in evaluation["rows"]] == [True, None, None]
    assert "whoever has the whole file" in evaluation["notes"][0]
    assert "made outside Heldout" in run.load_digest().verdict[0].text
    assert len(read_records(backend, LookRecord)) == 1
    with pytest.raises(Conflict, match="fitted outside the service"):
        models.load_tested_export(backend, model_id)


def test_share_hands_out_rows_only_with_its_term_and_withholds_ids_and_target_copies(backend):
    frame = make_classification_frame()
    frame = frame.assign(customer_id=frame.index + 1, code=frame.label.str[-1].astype(int))
    frame["hint"] = frame.code + np.random.default_rng(0).normal(0, 0.01, len(frame))
    content = frame.to_csv(index=False).encode()
    dataset_id = datasets.upload_dataset(backend, "t.csv", content, ReadOptions()).id
    create_tokens(backend.database, ["student"], False)

    def share(**terms):
        sharing.share_dataset(backend, dataset_id, sharing.ShareTerms(**terms), LOCAL_CALLER)

    def submit(**fields):
        spec = RunSpec(dataset=dataset_id, studies=BASELINES, **fields)
        return submit_run(backend, spec, Caller("student", is_admin=False))

    share(target="label")
    run_id = submit(features=["a", "customer_id", "code", "hint"])
    with pytest.raises(Forbidden, match="test_features"):
        load_feature_tables(backend, run_id)
    share(test_features=True)
    share(max_looks=2)
    tables = load_feature_tables(backend, run_id)
    assert list(tables.sealed) == list(tables.unsealed) == ["a"]
    assert tables.withheld_columns == ["customer_id", "code", "hint"]
    with pytest.raises(Forbidden, match="weight='code'"):
        load_feature_tables(backend, submit(weight="code"))
    sharing.withdraw_share(backend, dataset_id)
    with pytest.raises(Forbidden, match="withdrawn"):
        load_feature_tables(backend, run_id)
