"""Which integer targets are classes, and how many classes a target may have."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import confusion_matrix

from heldout_core.data.target import choose_task
from heldout_core.errors import InvalidInput
from heldout_core.plotting.confusion import build_confusion_panel
from heldout_core.readers.table import Table


def infer_task(values, features, target="y"):
    """The task, and whether a finding reports it."""
    frame = pd.DataFrame(features).rename(columns=str).assign(**{target: values}).astype(float)
    task, findings = choose_task(Table.from_frame(frame), target, None)
    return task, [finding.code for finding in findings] == ["numeric_target"]


@pytest.mark.parametrize("class_count", [68, 1000])
def test_consecutive_integers_are_classes_only_if_features_ignore_their_order(class_count):
    generator = np.random.default_rng(0)
    values = generator.permutation(np.repeat(np.arange(class_count), 10))
    noise = generator.normal(size=(len(values), 4))
    clusters = 2 * generator.normal(size=(class_count, 4))[values] + noise
    assert infer_task(values, clusters) == ("classification", True)
    for slope in 0, 0.02, 100:
        assert infer_task(values, slope * values[:, None] + noise) == ("regression", True)
    assert infer_task(values, noise, "class_id") == ("classification", True)


def test_skewed_counts_are_amounts():
    generator = np.random.default_rng(0)
    values = np.append(np.arange(60), generator.geometric(0.1, 3000) % 60)
    assert infer_task(values, generator.normal(size=(60, 4))[values] + 0.1) == ("regression", True)


def test_class_count_limit():
    def make_table(class_count):
        return Table.from_frame(pd.DataFrame({"y": [f"c{k}" for k in range(class_count)] * 3}))

    assert choose_task(make_table(1000), "y", None) == ("classification", [])
    with pytest.raises(InvalidInput, match="1,001 classes, and the limit is 1,000"):
        choose_task(make_table(1001), "y", None)


def test_confusion_panel_sums_the_classes_with_few_errors():
    true_labels = np.repeat(np.arange(200), 5)
    predicted = np.where(true_labels == 150, 170, true_labels)
    counts = confusion_matrix(true_labels, predicted).tolist()
    panel = build_confusion_panel("title", [str(k) for k in range(200)], counts)
    assert [*panel.labels[:2], panel.labels[-1]] == ["150", "170", "(170 other classes)"]
    assert (panel.counts[0][:2], panel.counts[-1][-1], np.sum(panel.counts)) == ([0, 5], 850, 1000)
