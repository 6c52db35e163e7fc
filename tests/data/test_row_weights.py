import numpy as np
import pytest

from heldout_core.errors import InvalidInput
from tests.support import get_findings, make_classification_frame, prepare_frame

FRAME = make_classification_frame(classes=2).assign(w=np.arange(300) % 7 + 0.5)
TRAIN, VALIDATION, TEST = prepare_frame(FRAME).parts


def replace_weights(row_indices, value):
    return FRAME.assign(w=FRAME.w.mask(FRAME.index.isin(row_indices), value))


def test_weights_follow_their_rows_and_are_not_a_feature():
    prepared = prepare_frame(FRAME, weight="W")
    assert [*prepared.unsealed.feature_schema.columns] == [*"abcde"]
    assert prepared.parts[2].tolist() == TEST.tolist()
    assert prepared.unsealed.weights.tolist() == FRAME.w[np.append(TRAIN, VALIDATION)].tolist()
    assert prepared.sealed.weights.tolist() == FRAME.w[TEST].tolist()


def test_rows_have_no_weights_by_default():
    prepared = prepare_frame(FRAME)
    assert (prepared.unsealed.weights, prepared.sealed.weights) == (None, None)


def test_test_dataset_and_split_column_supply_test_weights():
    marked = FRAME.assign(part=np.where(FRAME.index < 250, "train", "test"))
    for prepared in (
        prepare_frame(FRAME[:250], FRAME[250:], weight="w"),
        prepare_frame(marked, weight="w", split={"column": "part"}),
    ):
        assert prepared.sealed.weights.tolist() == FRAME.w[prepared.parts[2] % 250 + 250].tolist()


def test_rows_of_zero_weight_are_dropped_after_the_split():
    frame = replace_weights([*TRAIN[:5], *VALIDATION[:3], *TEST[:2]], 0)
    prepared = prepare_frame(frame, weight="w", split={"duplicates": "independent"})
    unsealed, sealed = prepared.unsealed, prepared.sealed
    assert prepared.parts[2].tolist() == TEST.tolist()
    assert unsealed.values[unsealed.train, 0].tolist() == frame.a[TRAIN[5:]].tolist()
    assert unsealed.values[unsealed.validation, 0].tolist() == frame.a[VALIDATION[3:]].tolist()
    assert sealed.values[:, 0].tolist() == frame.a[TEST[2:]].tolist()
    assert (prepared.identities.index - 1).tolist() == [*TRAIN[5:], *VALIDATION[3:]]
    [finding] = prepared.findings
    assert "weight 0: 8 training or validation rows" in finding.message


@pytest.mark.parametrize("rare_class", ["class 0", "class 1"])
def test_positive_class_is_the_rarer_by_weight(rare_class):
    frame = FRAME.assign(w=np.where(FRAME.label == rare_class, 1.0, 9))
    prepared = prepare_frame(frame, weight="w")
    feature_schema = prepared.unsealed.feature_schema
    assert feature_schema.classes[feature_schema.positive] == rare_class
    assert [*get_findings(prepared)] == ["row_weights", "rare_positives"]


@pytest.mark.parametrize(
    ("frame", "fields", "message"),
    [
        (FRAME, {"weight": "x"}, "no column 'x'"),
        (FRAME, {"weight": "label"}, "is the target"),
        (FRAME, {"features": ["a", "w"]}, "which is the weight column"),
        (FRAME.assign(w=["light", "heavy"] * 150), {}, "requires a number column"),
        (replace_weights(TRAIN[:1], -2), {}, f"data row {TRAIN[0] + 1} has the value -2"),
        (replace_weights(VALIDATION[:1], np.nan), {}, f"row {VALIDATION[0] + 1} has no value"),
        (replace_weights(TRAIN[:1], np.inf), {}, "has the value inf"),
        (replace_weights(TEST[:1], -2), {}, r"a test row has no value or one outside that range\."),
        (replace_weights(TRAIN, 0), {}, "0 in all training rows"),
        (replace_weights(VALIDATION, 0), {}, "0 in all validation rows"),
        (replace_weights(TEST, 0), {}, "0 in all test rows"),
        (FRAME.assign(w=(FRAME.label == "class 0") * 1.0), {}, "same value of target"),
        (FRAME, {"test": FRAME[:50].drop(columns="w")}, "missing from split.test_dataset"),
    ],
)
def test_invalid_weights_are_rejected(frame, fields, message):
    with pytest.raises(InvalidInput, match=message):
        prepare_frame(frame, **{"weight": "w"} | fields)
