"""Scoring a tested model on later labelled rows."""

import io
from functools import partial

import numpy as np
import pytest
from sklearn import metrics

from heldout_core.access.accounts import LOCAL_CALLER, Caller
from heldout_core.errors import InvalidInput
from heldout_core.readers.options import ReadOptions
from heldout_core.services import datasets, scoring, sharing
from heldout_core.serving.inputs import parse_columns
from heldout_core.store.files import FileStore
from tests import support

CLASSES, AMOUNTS = support.make_classification_frame(2000, 2), support.make_regression_frame(2000)


def score_in_service(backend, model, frame):
    parse_inputs = partial(parse_columns, columns=dict(frame), field_path="rows")
    return scoring.score_model(backend, model.card["model_id"], parse_inputs)


def test_scores_match_scikit_learn_and_detect_a_change(train_model):
    model, rows = train_model(CLASSES[:1000], metric="accuracy"), CLASSES[1000:]
    scores = model.score(rows).set_index("metric")
    assert scores.index[0] == "accuracy"
    assert scores.score.accuracy == metrics.accuracy_score(rows.label, model.predict(rows))
    assert scores.score.loss == pytest.approx(
        metrics.log_loss(rows.label, model.predict_proba(rows))
    )
    assert scores.test_score_low.loss == model.card["test"]["test_loss_low"]
    assert scores.score.between(scores.score_low, scores.score_high).all()
    assert set(scores.change) == {"none"}
    assert set(model.score(rows.assign(label=rows.label.to_numpy()[::-1])).change) == {"worse"}
    assert set(model.score(rows.assign(label=model.predict(rows))).change) >= {"better"}


def test_scores_use_the_weights_and_groups_of_the_run(train_model):
    frame = AMOUNTS.assign(w=np.arange(2000) % 4, site=np.arange(2000) // 10)
    model, rows = train_model(frame[:1000], weight="W", split={"group": "site"}), frame[1000:]
    with pytest.warns(UserWarning, match="250 rows with weight 0"):
        scores = model.score(rows)
    expected = metrics.mean_absolute_error(rows.label, model.predict(rows), sample_weight=rows.w)
    assert scores.set_index("metric").score.mae == pytest.approx(expected)
    assert "the 750 rows are in 100 groups" in scores.attrs["notes"][0]
    with pytest.raises(InvalidInput, match="Correct row 1"):
        model.score(rows.assign(w=-1))


@pytest.mark.parametrize(
    ("split", "note"),
    [
        ({"group": ["tens", "hundreds"]}, "are in 20 groups"),
        ({"group": "scan", "group_stem": 1}, "are in 50 groups"),
        ({"time": ["hundreds", "tens"]}, "blocks of consecutive time"),
        ({"adjacent_rows": "together"}, "assumed to be in order"),
    ],
)
def test_intervals_resample_the_units_of_the_split(train_model, split, note):
    indices = np.arange(500)
    frame = AMOUNTS[:500].assign(
        tens=indices // 10 % 10, hundreds=indices // 100, scan=[f"P{i // 4}_{i}" for i in indices]
    )
    model = train_model(frame[:300], features=["a", "b"], split=split)
    assert note in " ".join(model.score(frame[300:]).attrs["notes"])


def test_missing_and_unknown_labels_are_reported(train_model):
    model, rows = train_model(CLASSES[:300]), CLASSES[300:400]
    with pytest.raises(InvalidInput, match=r"needs the column.*'label'"):
        model.score(rows.drop(columns="label"))
    with pytest.raises(InvalidInput, match="No row is left"):
        model.score(rows.assign(label=None))
    with pytest.raises(InvalidInput, match="Use the training labels: 'class 0', 'class 1'"):
        model.score(rows.assign(label="yes"))
    many_labels = [f"typo {index}" for index in range(101)] + ["class 0"] * 199
    with pytest.raises(InvalidInput, match=r"101 of 300 rows.*Use the training labels"):
        model.score(CLASSES[300:600].assign(label=many_labels))
    labels = [None] * 20 + ["class 2"] * 8 + [*model.predict(rows[28:])]
    with pytest.warns(UserWarning, match="8 of 100 rows have a label|Left out: 20 rows") as caught:
        scores = model.score(rows.assign(label=labels))
    assert len(caught) == 2
    assert scores.set_index("metric").score.accuracy == 72 / 80


def test_images_are_scored_from_npz(train_model, tmp_path):
    rng, labels = np.random.default_rng(0), np.arange(200) % 2
    images = (rng.integers(200, size=(200, 4, 4)) + 30 * labels[:, None, None]).astype(np.uint8)
    np.savez(content := io.BytesIO(), x=images[:100], y=labels[:100])
    model, path = train_model(content.getvalue()), tmp_path / "later.npz"
    np.savez(path, x=images[100:], y=labels[100:])
    accuracy = model.score(path).set_index("metric").score.accuracy
    assert accuracy == np.mean(model.predict(path) == labels[100:])
    np.savez(path, x=images[100:])
    with pytest.raises(InvalidInput, match="with their labels"):
        model.score(path)


def test_service_leaves_out_the_rows_of_the_run(backend, train_model):
    frame = AMOUNTS.assign(part=["train", "train", "validation", "test"] * 500)
    model = train_model(frame[:400], split={"column": "part"})
    with pytest.raises(InvalidInput, match="100 rows that the model was trained, validated or"):
        score_in_service(backend, model, frame[3:400:4].assign(label=0.0))
    cumulative = score_in_service(backend, model, frame)
    assert cumulative.rows == score_in_service(backend, model, frame[400:]).rows
    assert cumulative.row_count == 1600
    assert cumulative.warnings[0].startswith("Left out: 400 rows")


def test_later_rows_that_are_equal_by_chance_are_kept(backend, train_model):
    frame = CLASSES.round()
    model = train_model(frame[:1000])
    scores = score_in_service(backend, model, frame[1000:])
    assert (scores.row_count, scores.warnings) == (1000, [])


def test_scoring_on_a_share_never_reads_sealed_rows(backend, train_model, monkeypatch):
    content = AMOUNTS[:400].to_parquet()
    dataset_id = datasets.upload_dataset(backend, "table", content, ReadOptions()).id
    sharing.share_dataset(backend, dataset_id, sharing.ShareTerms(target="label"), LOCAL_CALLER)
    model = train_model(dataset_id, Caller("student", is_admin=False))
    monkeypatch.delattr(FileStore, "load_sealed_rows")
    assert score_in_service(backend, model, AMOUNTS[400:]).row_count == 1600
