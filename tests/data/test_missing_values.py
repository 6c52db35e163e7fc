import numpy as np

from tests.support import make_classification_frame, prepare_frame


def test_findings_count_missing_and_constant_cells_in_unsealed_rows_only():
    frame = make_classification_frame().assign(part=["train"] * 250 + ["test"] * 50, flag=0.0)
    frame.loc[:4, "a"] = frame.loc[:19, "b"] = frame.loc[250:, "c"] = np.nan
    frame.loc[260, "flag"] = 1.0
    prepared = prepare_frame(frame, split={"column": "part"})
    findings = {finding.code: finding for finding in prepared.findings}
    assert findings["missing_values"].columns == ["b", "a"]
    assert "250 training and validation rows" in findings["missing_values"].message
    assert "b (20), a (5)." in findings["missing_values"].message
    assert "among the training and validation rows: flag." in findings["constant_columns"].message
