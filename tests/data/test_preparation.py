import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, PolynomialFeatures, StandardScaler

from heldout_core.data.sampling import RowSplitter
from heldout_core.fitting.fit import SamplingSpec
from heldout_core.models.encoders.dense import DenseEncoder
from heldout_core.models.preprocessing import PreprocessingConfig, TrainingRows
from tests.support import get_findings, make_classification_frame, prepare_frame


def test_split_and_subsets_match_scikit_learn():
    frame = make_classification_frame(503)
    train, holdout = train_test_split(frame, test_size=0.3, stratify=frame.label, random_state=42)
    validation, test = train_test_split(
        holdout, test_size=0.5, stratify=holdout.label, random_state=42
    )
    subset, _ = train_test_split(train, train_size=50, stratify=train.label, random_state=7)
    result = prepare_frame(frame)
    rows = result.unsealed
    assert rows.values[:, 0].tolist() == [*train.a, *validation.a]
    assert result.sealed.values[:, 0].tolist() == test.a.tolist()
    assert (
        rows.values[SamplingSpec(seed=7, size=50).draw_indices(rows).train, 0].tolist()
        == subset.a.tolist()
    )


def test_feature_selection_does_not_change_test_rows():
    frame = pd.concat(
        [make_classification_frame(), make_classification_frame()[:40]], ignore_index=True
    )
    assert np.array_equal(
        prepare_frame(frame).sealed.values[:, 1],
        prepare_frame(frame, features=["b"]).sealed.values[:, 0],
    )


@pytest.mark.parametrize("ids", [None, np.arange(500.0), np.arange(500.0) ** 3 % 999_983])
def test_duplicates_stay_in_one_partition_of_splits_folds_and_early_stopping(ids):
    frame = pd.concat(
        [
            make_classification_frame(),
            make_classification_frame()[:150],
            make_classification_frame()[:50],
        ],
        ignore_index=True,
    )
    result = prepare_frame(frame if ids is None else frame.assign(id=ids))
    rows = result.unsealed
    assert get_findings(result).keys() >= {"copies_together"}
    assert (rows.train_row_count, len(result.sealed.labels)) == pytest.approx((350, 75), abs=2)
    indices = SamplingSpec(seed=1, folds=4, fold=2, uses_stopping_split=True).draw_indices(rows)
    partitions = [
        rows.values[partition, 0]
        for partition in (indices.train, indices.stopping, indices.scored, rows.validation)
    ]
    partitions.append(result.sealed.values[:, 0])
    assert sum(len(set(partition)) for partition in partitions) == 300


def test_coincidental_duplicates_are_split_independently():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.integers(3, size=(600, 4)), columns=[*"abc", "label"], dtype=float)
    result = prepare_frame(frame)
    assert (result.unsealed.groups, get_findings(result)) == (
        None,
        {"equal_by_chance": [], "numeric_target": ["label"]},
    )
    assert result.unsealed.feature_schema.classes == ["0", "1", "2"]


def test_class_with_one_or_two_rows_goes_to_training_set():
    frame = make_classification_frame()
    frame.loc[:2, "label"] = ["one", "two", "two"]
    result = prepare_frame(frame)
    assert np.bincount(result.unsealed.labels[result.unsealed.train])[3:].tolist() == [1, 2]
    assert "rare_classes" in get_findings(result)


def test_leaking_and_uninformative_columns_are_excluded_unless_requested():
    frame = make_classification_frame().sort_values("label", ignore_index=True)
    frame = frame.assign(
        row=np.arange(300.0),
        key=[f"k{row}" for row in range(300)],
        same=1.0,
        remark=[f"text {row % 250}" for row in range(300)],
        code=frame.label.str[-1].astype(float) * 7,
    )
    result = prepare_frame(frame)
    assert [feature.name for feature in result.unsealed.feature_schema.features] == list("abcde")
    assert get_findings(result) == {
        "identifier_columns": ["row", "key"],
        "constant_columns": ["same"],
        "text_columns": ["remark"],
        "target_copies": ["code"],
    }
    assert prepare_frame(frame, features=["A", "row"]).unsealed.values.shape[1] == 2


def test_split_column_without_validation_rows_draws_them_from_training_rows():
    frame = make_classification_frame().assign(part=["Train"] * 200 + ["TEST"] * 100)
    result = prepare_frame(frame, split={"column": "part"})
    assert (result.unsealed.train_row_count, len(result.unsealed.validation)) == (170, 30)
    assert result.sealed.values[:, 0].tolist() == frame.a[200:].tolist()


@pytest.mark.parametrize("degree", [1, 2, 3])
def test_preprocessing_matches_a_pipeline_fitted_on_the_training_rows(degree):
    frame = make_classification_frame(60).assign(colour=["red", "green", "blue"] * 19 + ["new"] * 3)
    frame = frame.assign(a=frame.a * 1e-5, b=frame.b + 1e3, c=frame.c.mask(frame.d > 1))
    feature_schema = prepare_frame(frame, features=[*"abc", "colour"]).unsealed.feature_schema
    column_transformer = make_column_transformer(
        (SimpleImputer(), list("abc")), (OneHotEncoder(handle_unknown="ignore"), ["colour"])
    )
    reference_pipeline = make_pipeline(
        column_transformer, PolynomialFeatures(degree, include_bias=False), StandardScaler()
    )
    rows = TrainingRows(
        feature_schema, feature_schema.encode(frame[:40], {})[0], None, np.arange(40)
    )
    encoder, features = DenseEncoder.fit(PreprocessingConfig(degree), rows)
    assert features == pytest.approx(reference_pipeline.fit_transform(frame[:40]), abs=1e-8)
    loaded_encoder = DenseEncoder.load(PreprocessingConfig(degree), encoder.save())
    assert loaded_encoder.transform(feature_schema.encode(frame[40:], {})[0]) == pytest.approx(
        reference_pipeline.transform(frame[40:]), abs=1e-8
    )


def test_small_subset_keeps_rare_class():
    labels = (np.arange(1000) < 15).astype(int)
    assert np.bincount(labels[RowSplitter(labels).draw_subset(23, seed=42)]).tolist() == [22, 1]


def test_rows_with_only_unknown_categories_yield_zero_features():
    frame = make_classification_frame(60).assign(colour=["red", "green"] * 25 + [None] * 10)
    feature_schema = prepare_frame(frame, features=["colour"]).unsealed.feature_schema
    values = feature_schema.encode(frame[50:].assign(colour="new"), {})[0]
    rows = TrainingRows(feature_schema, values, None, np.arange(10))
    _, features = DenseEncoder.fit(PreprocessingConfig(2), rows)
    assert features.tolist() == [[0, 0]] * 10
