from itertools import pairwise, product

import numpy as np
import pandas as pd
import pytest
from pydantic import ValidationError
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.metrics import r2_score
from sklearn.model_selection import GroupKFold, KFold, cross_val_predict

from heldout_core.data import dependence
from heldout_core.data.preparation import prepare_table
from heldout_core.data.row_keys import extract_stems
from heldout_core.data.spec import DataSpec
from heldout_core.errors import InvalidInput
from heldout_core.fitting.fit import SamplingSpec
from heldout_core.readers.table import Table
from tests.support import (
    SUBJECT_INDICES,
    get_findings,
    make_regression_frame,
    make_subject_frame,
    prepare_frame,
)

WORDS = np.array(["".join(letters) for letters in product("abcdefgh", repeat=2)])
SHUFFLED_ROWS = np.random.default_rng(0).permutation(len(SUBJECT_INDICES))


def make_random_walks(row_count=600):
    steps = np.random.default_rng(0).normal(size=(row_count, 5))
    return pd.DataFrame(steps.cumsum(axis=0), columns=[*"abcd", "label"])


def make_shop_panel():
    generator = np.random.default_rng(0)
    days, shops = np.divmod(np.arange(1200), 20)
    price = generator.normal(size=1200)
    return pd.DataFrame(
        {
            "date": pd.Timestamp("2024-01-01") + pd.to_timedelta(days, "D"),
            "shop_id": shops * 1.0,
            "price": price,
            "label": generator.normal(size=20)[shops] - price + generator.normal(size=1200),
        }
    )


def get_split_finding(result):
    return next(
        (finding for finding in result.findings if finding.code.startswith("split_by_")), None
    )


def list_all_parts(result):
    """Return a fold's training, early-stopping and scored row numbers, then validation and test."""
    sampling = SamplingSpec(seed=1, folds=3, fold=2, uses_stopping_split=True)
    indices = sampling.draw_indices(result.unsealed)
    fold_parts = indices.train, indices.stopping, indices.scored
    return [result.parts[0][part] for part in fold_parts] + result.parts[1:]


def assert_same_parts(actual, expected):
    assert [part.tolist() for part in actual.parts] == [part.tolist() for part in expected.parts]


@pytest.mark.parametrize("make_frame", [make_subject_frame, make_random_walks])
def test_dependent_neighbours_are_split_in_file_order_in_every_partition(make_frame):
    result = prepare_frame(make_frame())
    finding = get_split_finding(result)
    assert finding.code == "split_by_order"
    assert finding.shuffled_cv_score > finding.blocked_cv_score + 0.3
    assert f"{finding.shuffled_cv_score:.2f} on shuffled rows" in finding.message
    assert all(first.max() < second.min() for first, second in pairwise(list_all_parts(result)))
    assert result.sealed.times is not None


@pytest.mark.parametrize(
    ("cells", "expected_group", "expected_stem"),
    [
        (WORDS[SUBJECT_INDICES], "kappa", None),
        (SUBJECT_INDICES * 37.0 + 500, ["kappa"], None),
        ([f"s{subject}_{row}.wav" for row, subject in enumerate(SUBJECT_INDICES)], "kappa", 1),
        ([f"P{subject}V{row}" for row, subject in enumerate(SUBJECT_INDICES)], "kappa", 2),
    ],
    ids=["word", "number", "file name", "code"],
)
def test_entities_are_found_under_any_name_in_any_order(cells, expected_group, expected_stem):
    frame = make_subject_frame().assign(kappa=cells).iloc[SHUFFLED_ROWS]
    result = prepare_frame(frame)
    assert (result.rule.spec.group, result.rule.spec.group_stem) == (expected_group, expected_stem)
    subjects = SUBJECT_INDICES[SHUFFLED_ROWS]
    assert sum(len(set(subjects[part])) for part in list_all_parts(result)) == 40
    assert_same_parts(prepare_frame(frame, split=result.rule.spec), result)


def test_entities_without_an_id_are_found_by_their_attributes():
    attributes = np.random.default_rng(1).integers(7, size=(40, 4))[SUBJECT_INDICES] * 1.0
    frame = make_subject_frame()[["label"]].join(pd.DataFrame(attributes, columns=[*"wxyz"]))
    result = prepare_frame(frame.assign(noise=SHUFFLED_ROWS / 7).iloc[SHUFFLED_ROWS])
    subjects = SUBJECT_INDICES[SHUFFLED_ROWS]
    assert sum(len(set(subjects[part])) for part in result.parts) == 40
    assert set("wxyz") <= set(result.unsealed.feature_schema.columns)


def test_entity_column_of_a_wide_table_is_found():
    generator = np.random.default_rng(1)
    cells = generator.normal(size=(40, 50))[SUBJECT_INDICES] + generator.normal(size=(600, 50))
    frame = pd.DataFrame(cells).add_prefix("x").join(make_subject_frame().label)
    frame["kappa"] = SUBJECT_INDICES * 37.0 + 500
    assert prepare_frame(frame.iloc[SHUFFLED_ROWS]).rule.spec.group == ["kappa"]


def test_time_in_several_columns_is_found_in_a_shuffled_file():
    dates = pd.date_range("2020-01-01", periods=600)
    frame = make_random_walks().assign(day=dates.day * 1.0, yr=dates.year * 1.0)
    result = prepare_frame(frame.assign(month=dates.month * 1.0).iloc[SHUFFLED_ROWS])
    assert get_findings(result)["split_by_time"] == ["yr", "month", "day"]
    days = [SHUFFLED_ROWS[part] for part in result.parts]
    assert all(first.max() < second.min() for first, second in pairwise(days))


def test_file_sorted_by_class_is_split_in_order_within_each_class():
    frame = make_subject_frame().assign(label=np.where(SUBJECT_INDICES < 20, "ill", "well"))
    result = prepare_frame(frame)
    assert get_split_finding(result).cv_metric == "roc_auc"
    assert sorted(result.parts[2]) == [*range(255, 300), *range(555, 600)]


def test_scores_match_scikit_learn_on_the_unsealed_rows():
    result = prepare_frame(make_subject_frame().assign(subject=SUBJECT_INDICES * 1.0))
    rows, finding = result.unsealed, get_split_finding(result)
    model = ExtraTreesRegressor(8, min_samples_leaf=3, random_state=0)
    shuffled, blocked = (
        r2_score(rows.labels, cross_val_predict(model, rows.values, rows.labels, cv=folds))
        for folds in (
            KFold(3, shuffle=True, random_state=0),
            list(GroupKFold(3).split(rows.values, groups=rows.groups)),
        )
    )
    assert finding.shuffled_cv_score == pytest.approx(shuffled, abs=0.08)
    assert finding.blocked_cv_score == pytest.approx(blocked, abs=0.35)


@pytest.mark.parametrize(
    "extra_columns", [{}, {"kappa": WORDS[SUBJECT_INDICES]}, {"subject": SUBJECT_INDICES * 1.0}]
)
def test_spec_of_the_finding_shuffles(extra_columns):
    frame = make_subject_frame().assign(**extra_columns)
    result = prepare_frame(frame, split=get_split_finding(prepare_frame(frame)).spec["split"])
    assert (result.unsealed.groups, result.unsealed.times) == (None, None)


def test_adjacent_rows_overrides_the_check():
    independent = prepare_frame(make_subject_frame(), split={"adjacent_rows": "independent"})
    assert get_split_finding(independent) is None
    frame = pd.concat([make_regression_frame(), make_regression_frame()[:20]])
    result = prepare_frame(frame, split={"adjacent_rows": "together"})
    assert get_split_finding(result).shuffled_cv_score is None
    assert sum(map(len, result.parts)) == 320
    assert sorted(result.parts[2]) == list(range(252, 300))


def test_null_that_turns_off_a_named_column_shuffles():
    dated = make_random_walks().assign(when=pd.date_range("2020-01-01", periods=600))
    assert get_split_finding(prepare_frame(dated, split={"time": None})) is None
    named = make_subject_frame().assign(subject=SUBJECT_INDICES * 1.0)
    assert get_split_finding(prepare_frame(named, split={"group": None})) is None


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("sort_column", ["label", "a", "region"])
def test_independent_rows_stay_shuffled_however_they_are_sorted(seed, sort_column):
    frame = make_regression_frame(600, seed).assign(region=WORDS[SHUFFLED_ROWS % 20])
    frame["label"] += SHUFFLED_ROWS % 20 % 7
    assert get_split_finding(prepare_frame(frame.sort_values(sort_column))) is None


def test_independent_rows_stay_shuffled_if_the_target_is_one_of_several_sort_keys():
    frame = make_regression_frame(900).assign(age=np.arange(900) * 7 % 9 + 20.0)
    assert get_split_finding(prepare_frame(frame.sort_values(["age", "label"]))) is None
    counts = frame.assign(label=frame.label.clip(lower=0), is_zero=frame.label <= 0)
    counts = counts.sort_values(["is_zero", "age"]).drop(columns="is_zero")
    assert get_split_finding(prepare_frame(counts)) is None


def test_listing_of_all_combinations_stays_shuffled():
    frame = pd.DataFrame(product([0.0, 1, 2], repeat=6), columns=[*"abcdef"])
    frame["label"] = np.where((frame.a + frame.b * frame.c + frame.d) % 2, "odd", "even")
    assert get_split_finding(prepare_frame(frame)) is None


def test_features_and_a_leaking_column_do_not_change_the_split():
    frame = make_random_walks()
    expected = prepare_frame(frame)
    assert_same_parts(prepare_frame(frame, features=["a"]), expected)
    assert_same_parts(prepare_frame(frame.assign(leak=frame.label.round(1))), expected)


def test_reported_scores_ignore_the_sealed_rows():
    frame = make_random_walks()
    expected = prepare_frame(frame)
    frame.loc[expected.parts[2], "label"] += 3
    assert get_split_finding(prepare_frame(frame)) == get_split_finding(expected)


@pytest.mark.parametrize("source", ["shuffled", "column", "test_dataset"])
def test_check_reads_no_test_row(source, monkeypatch):
    checked_values, choose_split = set(), dependence.DependenceCheck.choose_split

    def record_rows(check):
        checked_values.update(check.table.frame.a)
        return choose_split(check)

    monkeypatch.setattr(dependence.DependenceCheck, "choose_split", record_rows)
    frame, is_test = make_subject_frame(), SHUFFLED_ROWS < 100
    if source == "shuffled":
        result = prepare_frame(make_regression_frame())
    elif source == "column":
        marks = np.where(is_test, "test", "train")
        result = prepare_frame(frame.assign(part=marks), split={"column": "part"})
    else:
        result = prepare_frame(frame[~is_test], frame[is_test])
    assert checked_values == set(result.unsealed.values[:, 0])
    assert (result.unsealed.times is None) == (source == "shuffled")


@pytest.mark.parametrize("sort_columns", [["date"], ["shop_id", "date"]])
def test_panel_of_shops_is_split_by_time_alone_and_keeps_the_shop_as_a_feature(sort_columns):
    result = prepare_frame(make_shop_panel().sort_values(sort_columns))
    assert (result.rule.spec.group, result.rule.spec.time) == (None, "date")
    assert list(map(len, result.parts)) == [840, 180, 180]
    assert "shop_id" in result.unsealed.feature_schema.columns


@pytest.mark.parametrize(("name", "is_feature"), [("zone_id", True), ("patient_id", False)])
def test_harmless_identifier_is_a_feature_unless_it_names_a_person(name, is_feature):
    frame = make_shop_panel().drop(columns="date").rename(columns={"shop_id": name})
    result = prepare_frame(frame.sample(frac=1, random_state=0))
    assert (name in result.unsealed.feature_schema.columns) == is_feature
    assert result.rule.spec.group == (None if is_feature else name)


def test_identifier_that_flatters_stays_the_group():
    frame = make_subject_frame().assign(device_id=SUBJECT_INDICES // 2 * 1.0)
    assert prepare_frame(frame.iloc[SHUFFLED_ROWS]).rule.spec.group == "device_id"


def test_sorted_measurement_is_a_feature_and_a_sorted_id_is_not():
    generator = np.random.default_rng(0)
    numbers = np.sort(generator.choice(np.arange(400.0, 5000), 300, replace=False))
    frame = make_regression_frame().assign(area=numbers)
    frames = {
        True: [frame.assign(label=frame.label + numbers / 500)],
        False: [frame, frame.assign(label=np.where(numbers < 2000, "low", "high"))],
    }
    for is_feature, variants in frames.items():
        for variant in variants:
            assert ("area" in prepare_frame(variant).unsealed.feature_schema.columns) == is_feature


def test_sorted_measurement_is_judged_on_fewer_than_eight_unsealed_rows():
    sizes = np.arange(1.0, 21) ** 3
    frame = pd.DataFrame({"size": sizes, "a": np.cos(sizes), "label": np.sin(sizes)})
    assert len(prepare_frame(frame, split={"test": 0.7}).unsealed.labels) < 8


def test_stems_are_leading_segments():
    cells = pd.Series(["P17_left.png", "P17a", "#é-2-3", "--", None], dtype="str")
    assert extract_stems(cells, 1).fillna("").tolist() == ["P17", "P", "é", "", ""]
    assert extract_stems(cells, 2).fillna("").tolist() == ["P17_left", "P17", "é-2", "", ""]


def test_group_stem_requires_one_column_of_strings():
    with pytest.raises(ValidationError, match=r"requires split\.group to name one column"):
        prepare_frame(make_subject_frame(), split={"group_stem": 1})
    with pytest.raises(InvalidInput, match="requires a column of strings"):
        prepare_frame(make_subject_frame(), split={"group": "a", "group_stem": 1})


def test_previous_split_that_cannot_be_kept_is_reported():
    table = Table.from_frame(make_regression_frame())
    spec, rows = DataSpec(dataset="d", target="label"), np.arange(300)
    redrawn = prepare_table(table, spec, None, lambda _: [rows[:250], rows[250:], rows[:0]])
    assert "on 45 of the 45 test rows" in redrawn.findings[0].message
    assert redrawn.findings[0].code == "split_redrawn"
    kept = prepare_table(table, spec, None, lambda _: [rows[:250], rows[:0], rows[250:]])
    assert kept.parts[2].tolist() == rows[250:].tolist()
    assert sorted(np.concatenate(kept.parts[:2])) == rows[:250].tolist()
    assert len(kept.parts[1]) == pytest.approx(44, abs=1)


@pytest.mark.parametrize("seed", range(12))
def test_awkward_columns_give_disjoint_parts_that_the_resolved_spec_reproduces(seed):
    generator = np.random.default_rng(seed)
    frame = make_subject_frame()[: generator.choice([125, 200, 600])]
    subjects, rows = SUBJECT_INDICES[: len(frame)], np.arange(len(frame))
    columns = {
        "empty": np.full(len(frame), np.nan),
        "huge": frame.a * 1e200,
        "kappa": WORDS[subjects],
        "file": [f"s{subject}-{row}" for row, subject in enumerate(subjects)],
        "year": 1990.0 + rows % 15,
        "month": 1.0 + rows % 4,
        "store_id": rows % 11 * 1.0,
        "seen": pd.Timestamp("2020") + pd.to_timedelta(subjects % 17, "D"),
    }
    for name in generator.choice(list(columns), 4, replace=False):
        is_missing = generator.random(len(frame)) < generator.choice([0, 0.005, 0.3])
        frame[str(name)] = pd.Series(columns[name]).mask(is_missing)
    if seed % 2:
        frame["label"] = WORDS[(frame.label.rank(pct=True) * (seed + 1) ** 1.2).astype(int)]
    if seed % 3:
        frame = frame.sample(frac=1, random_state=seed)
    result = prepare_frame(frame)
    assert pd.Index(np.concatenate(result.parts)).is_unique
    repeated = prepare_frame(frame, split=result.rule.spec)
    assert_same_parts(repeated, result)
    assert repeated.unsealed.feature_schema == result.unsealed.feature_schema
