"""Categories, text, outliers and skewed targets, from a frame to a stored model's predictions."""

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import Ridge
from sklearn.metrics import r2_score
from sklearn.preprocessing import OneHotEncoder, TargetEncoder

from heldout_core.data.feature_schema import MAX_TARGET_COLUMNS, Feature, FeatureSchema
from heldout_core.data.preparation import prepare_table
from heldout_core.data.spec import DataSpec
from heldout_core.data.text_values import WORD_PATTERN
from heldout_core.fitting.fit import Fit
from heldout_core.fitting.predictor import Predictor
from heldout_core.fitting.training import run_fits
from heldout_core.models.base import TrainingContext
from heldout_core.models.encoders.categories import CategoryEncoder, estimate_smoothing
from heldout_core.models.encoders.dense import DenseEncoder
from heldout_core.models.encoders.supervised import SupervisedEncoder
from heldout_core.models.encoders.text import fit_text_encoder
from heldout_core.models.linear.spec import LinearSpec
from heldout_core.models.preprocessing import PreprocessingConfig, TrainingRows
from heldout_core.models.trees.spec import TreesSpec
from heldout_core.readers.files import read_file
from heldout_core.readers.options import NO_OPTIONS
from heldout_core.serving.coefficients import list_coefficients
from tests.support import get_findings, make_regression_frame, prepare_frame

LATIN_WORDS = [f"{a}{b}{c}" for a in "bdfgk" for b in "aeiou" for c in "lmnrst"]
HAN_WORDS = [chr(0x4E00 + index) + chr(0x5E00 + index) for index in range(150)]


def fit_predictor(model, rows):
    context = TrainingContext(len(rows.feature_schema.classes))
    [(_, result, arrays)] = run_fits([Fit(model=model)], rows, context)
    assert result.state == "fitted", result.error
    stored = safetensors.numpy.save({k: np.ascontiguousarray(v) for k, v in arrays.items()})
    return Predictor(model, safetensors.numpy.load(stored), rows.feature_schema), result.metrics


def prepare_csv(frame):
    table, _ = read_file(frame.to_csv(index=False).encode(), NO_OPTIONS)
    return prepare_table(table, DataSpec(dataset="d", target="label"))


def make_town_frame(row_count, town_count):
    random = np.random.default_rng(0)
    towns, x = random.integers(town_count, size=row_count), random.normal(size=row_count)
    label = 10 * random.normal(size=town_count)[towns] + 6 * x + 3 * random.normal(size=row_count)
    return pd.DataFrame({"town": [f"town {town}" for town in towns], "x": x, "label": label})


def make_text_frame(row_count=300, words=LATIN_WORDS, separator=" "):
    """Each text has eight words of any class, and two of the ten that its class alone uses."""
    random = np.random.default_rng(0)
    labels = random.integers(2, size=row_count)
    word_indices = np.hstack(
        [
            random.integers(20, len(words), size=(row_count, 8)),
            random.integers(10, size=(row_count, 2)) + 10 * labels[:, None],
        ]
    )
    texts = [separator.join(words[i] for i in random.permutation(row)) for row in word_indices]
    return pd.DataFrame({"message": texts, "label": np.array(["ham", "spam"])[labels]})


@pytest.mark.parametrize("is_regression", [True, False])
def test_trees_match_lightgbm_with_native_categories_and_missing_values(is_regression):
    frame = make_town_frame(3000, 120)
    frame = frame.assign(x=frame.x.mask(frame.x > 1), town=frame.town.mask(frame.index % 11 == 0))
    if not is_regression:
        frame["label"] = np.where(frame.label > 0, "yes", "no")
    prepared = prepare_frame(frame)
    predictor, _ = fit_predictor(TreesSpec(rounds=20, patience=None), prepared.unsealed)
    train_indices, _, test_indices = prepared.parts
    columns = frame[["town", "x"]].astype({"town": "category"})
    peer = (LGBMRegressor if is_regression else LGBMClassifier)(
        n_estimators=20, reg_lambda=1, min_data_in_bin=1, verbosity=-1, n_jobs=1
    ).fit(columns.iloc[train_indices], frame.label.iloc[train_indices])
    outputs = predictor.predict(prepared.sealed.values)
    expected = peer.booster_.predict(columns.iloc[test_indices], num_threads=1)
    assert (outputs if is_regression else outputs[:, 1]) == pytest.approx(expected, abs=1e-4)


def test_trees_read_a_missing_cell_of_a_complete_column_as_its_mean():
    frame = make_regression_frame()
    rows = prepare_frame(frame.assign(a=frame.a + 100)).unsealed
    values = rows.values[[0, 0]]
    values[:, 0] = np.nan, rows.values[rows.train, 0].mean()
    missing, mean = fit_predictor(TreesSpec(rounds=10), rows)[0].predict(values)
    assert missing == mean


def test_target_encoding_matches_scikit_learn():
    random = np.random.default_rng(0)
    codes = random.integers(200, size=3000)
    labels = random.normal(size=200)[codes] + 2 * random.normal(size=3000)
    residuals = (labels - labels.mean())[:, None]
    sums = np.bincount(codes, residuals[:, 0])[:, None]
    smoothing = estimate_smoothing(np.bincount(codes), sums, np.square(residuals).sum(), len(codes))
    assert smoothing == pytest.approx(2**2, rel=0.25)
    peer = TargetEncoder(smooth=smoothing).fit(codes[:, None], labels)
    new_codes = np.arange(-2.0, 200)
    encoded = CategoryEncoder.fit(codes * 1.0, residuals, 200).transform(new_codes)
    assert encoded + labels.mean() == pytest.approx(peer.transform(new_codes[:, None]))


def test_400_categories_score_as_well_as_one_hot_ridge():
    frame = make_town_frame(4000, 400)
    prepared = prepare_frame(frame)
    predictor, _ = fit_predictor(LinearSpec(), prepared.unsealed)
    train_indices, _, test_indices = prepared.parts
    one_hot = np.c_[OneHotEncoder(sparse_output=False).fit_transform(frame[["town"]]), frame.x]
    peer = Ridge(0.1).fit(one_hot[train_indices], frame.label[train_indices])
    score = r2_score(prepared.sealed.labels, predictor.predict(prepared.sealed.values))
    assert score > peer.score(one_hot[test_indices], frame.label[test_indices]) - 0.01
    assert set(list_coefficients(predictor).feature) == {"(intercept)", "x", "town (score)"}


def test_training_scores_ignore_the_labels_of_the_row_and_of_its_copies():
    frame = make_town_frame(600, 150).assign(message=make_text_frame(600).message)
    rows = prepare_csv(frame).unsealed
    values, labels = rows.values.repeat(2, axis=0), rows.labels.repeat(2)
    groups = np.arange(len(labels)) // 2
    before, after = (
        SupervisedEncoder.fit(TrainingRows(rows.feature_schema, values, y, groups), [0])[1]
        for y in (labels, labels + 50 * (groups == 0))
    )
    assert before.shape[1] == 2
    assert np.array_equal(before[:2], after[:2])
    assert (before != after).any(axis=0).all()


def test_width_is_bounded_for_1000_classes_and_20000_categories():
    schema = FeatureSchema(
        target="y",
        classes=[str(label) for label in range(1000)],
        features=[Feature(name="c", type="category", categories=[*map(str, range(20_000))])],
    )
    codes = np.arange(40_000) % 20_000
    rows = TrainingRows(schema, codes[:, None] * 1.0, codes % 1000, np.arange(40_000))
    encoder, features = DenseEncoder.fit(PreprocessingConfig(), rows)
    assert features.shape[1] == schema.width == MAX_TARGET_COLUMNS
    assert len(np.unique(encoder.transform(rows.values[:1000]), axis=0)) == 1000


def test_text_scores_match_ridge_on_scikit_learns_tfidf():
    frame = make_text_frame(100)
    targets, folds = (frame.label == "spam").to_numpy(float), np.arange(100) % 2
    _, scores = fit_text_encoder(frame.message.tolist(), targets[:, None], folds)
    vectorizers = [
        TfidfVectorizer(token_pattern=WORD_PATTERN, ngram_range=(1, 2)),
        TfidfVectorizer(analyzer="char_wb", ngram_range=(1, 4)),
    ]
    blocks = [
        v.set_params(min_df=2, sublinear_tf=True).fit_transform(frame.message) for v in vectorizers
    ]
    tfidf = np.hstack([block.toarray() for block in blocks])
    expected = Ridge().fit(tfidf[1::2], targets[1::2] - targets[1::2].mean()).predict(tfidf[::2])
    assert scores[::2, 0] == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("model", [LinearSpec(), TreesSpec()])
@pytest.mark.parametrize(("words", "separator"), [(LATIN_WORDS, " "), (HAN_WORDS, "")])
def test_text_is_a_feature_with_or_without_spaces(model, words, separator):
    prepared = prepare_csv(make_text_frame(500, words, separator))
    assert not prepared.findings
    rows = prepared.unsealed
    predictor, metrics = fit_predictor(model, rows)
    predictions = predictor.predict(prepared.sealed.values).argmax(axis=1)
    assert np.mean(predictions == prepared.sealed.labels) > 0.9
    train_probabilities = predictor.predict(rows.values[rows.train])[
        rows.train, rows.labels[rows.train]
    ]
    assert metrics["train_loss"] == pytest.approx(-np.log(train_probabilities).mean())


@pytest.mark.parametrize("texts", [[""] * 6, ["a", "", "", "", "", ""], ["same words"] * 6])
@pytest.mark.parametrize("fold_count", [1, 5])
def test_text_without_information_gives_zero_scores(texts, fold_count):
    encoder, scores = fit_text_encoder(texts, np.eye(6)[:, :3], np.arange(6) % fold_count)
    assert np.abs([*scores, *encoder.transform(["", "new"])]).max() < 0.01


@pytest.mark.parametrize(
    ("words", "separator", "labels"),
    [
        (LATIN_WORDS, " ", ["kept", "left"]),
        (HAN_WORDS, "", ["留下", "离开"]),
        (LATIN_WORDS, " ", None),
    ],
)
def test_text_that_contains_the_target_is_reported(words, separator, labels):
    random = np.random.default_rng(1)
    label = pd.Series(random.choice(labels, 300) if labels else random.normal(size=300).round(3))
    message = make_text_frame(300, words, separator).message + separator + label.astype(str)
    prepared = prepare_csv(pd.DataFrame({"message": message, "label": label}))
    assert get_findings(prepared)["column_gives_target_away"] == ["message"]


def test_categories_that_mostly_repeat_are_kept_and_unique_ones_are_left_out():
    pairs = [f"shop {row // 2 if row < 200 else row}" for row in range(300)]
    frame = make_regression_frame().assign(item=[f"item {row % 280}" for row in range(300)])
    frame["shop"] = np.random.default_rng(0).permutation(pairs)
    assert get_findings(prepare_frame(frame)) == {"text_columns": ["item"]}


def test_outlying_cell_is_clipped_and_ordinary_extrapolation_is_not():
    weight = np.random.default_rng(0).uniform(50, 90, 600)
    frame = make_regression_frame(600)[["a"]].assign(weight=weight)
    rows = prepare_frame(frame.assign(label=frame.a + 0.2 * weight)).unsealed
    predictor, _ = fit_predictor(LinearSpec(penalty="none"), rows)
    outputs = predictor.predict(np.array([[0, 15.0], [0, 125], [0, 7000], [0, -1e300]]))
    assert outputs[:2] == pytest.approx([3, 25])
    assert outputs[2:] == pytest.approx([0.2 * 130, 0.2 * 10], abs=0.2)


def test_skewed_amounts_get_no_negative_prediction_and_log_target_fits_them():
    frame = make_regression_frame(500)
    frame["label"] = np.exp(frame.a - 0.5 * frame.b + 0.1 * np.sin(frame.index))
    rows = prepare_frame(frame).unsealed
    assert rows.suits_log_target
    assert fit_predictor(LinearSpec(), rows)[0].predict(rows.values).min() == 0
    predictor, metrics = fit_predictor(LinearSpec(log_target=True, penalty="none"), rows)
    peer = Ridge(1e-9).fit(rows.values[rows.train], np.log(rows.labels[rows.train]))
    expected = np.exp(peer.predict(rows.values[rows.validation]))
    assert predictor.predict(rows.values[rows.validation]) == pytest.approx(expected)
    assert metrics["validation_r2"] == pytest.approx(
        r2_score(rows.labels[rows.validation], expected)
    )
