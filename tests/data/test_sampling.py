import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.model_selection import KFold, TimeSeriesSplit

from heldout_core.data import sampling
from heldout_core.data.sampling import RowSplitter


@given(labels=st.lists(st.integers(0, 5), min_size=12, max_size=200).map(np.array), data=st.data())
def test_subset_of_a_large_table_has_each_class_in_proportion(labels, data):
    size = data.draw(st.integers(1, len(labels) - 1))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sampling, "MAX_SCIKIT_LEARN_SUBSET_ROWS", 10)
        rows = RowSplitter(labels).draw_subset(size, seed=0)
    assert len(rows) == len(set(rows)) == size
    assert size < len(set(labels)) or set(labels[rows]) == set(labels)
    class_counts = np.bincount(labels)
    counts = np.bincount(labels[rows], minlength=len(class_counts))
    assert np.abs(counts - class_counts * size / len(labels)).max() < len(set(labels))


@given(
    labels=st.lists(st.integers(0, 4), min_size=12, max_size=60).map(np.array),
    is_grouped=st.booleans(),
    data=st.data(),
)
def test_splits_and_folds_partition_the_rows_without_separating_groups(labels, is_grouped, data):
    groups = np.arange(len(labels)) // (1 + is_grouped)
    splitter = RowSplitter(labels, groups if is_grouped else None)
    size = data.draw(st.integers(1, len(labels) - 1))
    first, second = splitter.split_in_two(size, seed=0)
    assert sorted([*first, *second]) == list(range(len(labels)))
    assert abs(len(first) - size) <= is_grouped
    assert is_grouped or size < len(set(labels)) or set(labels[first]) == set(labels)
    folds = [splitter.get_fold(5, fold, seed=0) for fold in range(5)]
    assert sorted(row for _, scored in folds for row in scored) == list(range(len(labels)))
    for train, scored in (first, second), *folds:
        assert len(scored)
        assert not set(groups[train]) & set(groups[scored])


@given(seed=st.integers(0, 1000), day_count=st.integers(12, 300), is_grouped=st.booleans())
def test_time_splits_score_only_rows_later_than_all_training_rows(seed, day_count, is_grouped):
    strata, groups, times = (
        np.random.default_rng(seed).integers([2, 20, day_count], size=(300, 3)).T
    )
    splitter = RowSplitter(strata, groups if is_grouped else None, times)
    for train, scored in (
        splitter.split_in_two(210, seed),
        *(splitter.get_fold(3, fold, seed) for fold in range(3)),
    ):
        assert times[train].max() < times[scored].min()
        assert not is_grouped or not set(groups[train]) & set(groups[scored])


def test_time_and_regression_folds_match_scikit_learn():
    row_indices = np.arange(103)
    for times, reference in (
        (row_indices, TimeSeriesSplit(4)),
        (None, KFold(4, shuffle=True, random_state=3)),
    ):
        for fold, expected in enumerate(reference.split(row_indices)):
            actual = RowSplitter(0 * row_indices, None, times).get_fold(4, fold, seed=3)
            assert [part.tolist() for part in actual] == [part.tolist() for part in expected]


def test_consecutive_groups_in_time_drop_no_rows():
    row_indices = np.arange(200)
    first, second = RowSplitter(0 * row_indices, row_indices // 10, row_indices).split_in_two(
        140, seed=0
    )
    assert (first.tolist(), second.tolist()) == (
        row_indices[:140].tolist(),
        row_indices[140:].tolist(),
    )


def test_split_by_time_and_group_preserves_the_size_fraction():
    groups, times = np.divmod(np.arange(4000), 100)
    first, second = RowSplitter(0 * times, groups, times).split_in_two(2800, seed=0)
    assert len(first) / (len(first) + len(second)) == pytest.approx(0.7, abs=0.02)
    # The maximum retained fraction is 1 / (√0.7 + √0.3)².
    assert (len(first) + len(second)) / 4000 == pytest.approx(0.52, abs=0.02)


def test_subset_has_only_one_partial_group():
    groups = np.arange(200) // 10
    subset = RowSplitter(0 * groups, groups).draw_subset(45, seed=1)
    assert sorted(np.unique(groups[subset], return_counts=True)[1]) == [5, 10, 10, 10, 10]
