import numpy as np

from heldout_core.data.preparation import prepare_table
from heldout_core.data.spec import DataSpec
from heldout_core.fitting import fit_data
from heldout_core.fitting.fit import SamplingSpec
from heldout_core.models.mlp.spec import MlpSpec
from heldout_core.readers.table import Table
from tests.support import make_classification_frame


def test_large_validation_set_is_monitored_on_a_sample_and_scored_in_full(monkeypatch):
    monkeypatch.setattr(fit_data, "MAX_MONITORED_ROWS", 20)
    table = Table.from_frame(make_classification_frame())
    rows = prepare_table(table, DataSpec(dataset="", target="label")).unsealed
    data = fit_data.FitData.build(SamplingSpec(), MlpSpec().resolve_defaults(False), rows)
    assert len(data.scored.labels) == len(rows.validation) > 20
    matches = (data.eval_set.features[:, None] == data.scored.features).all(axis=2)
    indices = np.nonzero(matches)[1]
    assert len(set(indices)) == 20
    assert np.array_equal(data.eval_set.labels, data.scored.labels[indices])
