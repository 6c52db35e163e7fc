"""Files of predictions as people save them, and the errors for those that cannot be scored."""

import gzip
import io

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from heldout_core.data.feature_schema import Feature, FeatureSchema
from heldout_core.errors import InvalidInput
from heldout_core.readers.options import ReadOptions
from heldout_core.serving.prediction_files import parse_prediction_file

KEYS = ["ra", "rb", "rc"]
BINARY, THREE_CLASSES, REGRESSION = ["no", "yes"], ["0", "1", "2"], []
PROBABILITIES = [[0.875, 0.125], [0.25, 0.75], [0, 1]]
FRAME = pd.DataFrame({"row_key": KEYS, "probability_yes": [0.125, 0.75, 1]})


def parse(content, classes, keys=KEYS):
    feature_schema = FeatureSchema(
        target="y",
        classes=classes,
        positive=1 if len(classes) == 2 else None,
        features=[Feature(name="age"), Feature(name="prob_rain")],
    )
    content = content.encode() if isinstance(content, str) else content
    return parse_prediction_file(content, ReadOptions(), feature_schema, keys)


def save_workbook(frame):
    frame.to_excel(output := io.BytesIO(), index=False)
    return output.getvalue()


@pytest.mark.parametrize(
    "content",
    [
        "row_key,probability_no,probability_yes\nrc,0,1\nra,0.875,0.125\nrb,.25,7.5e-1\n",
        "row_key,yes\nra,0.125\nrb,0.75\nrc,1\n",
        "row_key,probability_no\nra,0.875\nrb,0.25\nrc,0\n",
        "Row_Key,Yes,No\nra,0.125,0.875\nrb,0.75,0.25\nrc,1,0\n",
        '"","row_key",".pred_class",".pred_no",".pred_yes"\n"1","ra","no",0.875,0.125\n'
        '"2","rb","yes",0.25,0.75\n"3","rc","yes",0,1\n',
        "\ufeffrow_key;probability_yes\r\nra;0,125\r\nrb;0,75\r\nrc;1\r\n\r\n",
        "row_key\tage\tprob_rain\tprediction\tprob_yes\nra\t1\t0\tno\t0.125\nrb\t\t0\tyes\t0.75\n"
        "rc\t3\t1\tyes\t1\n",
        FRAME.to_csv(),
        FRAME.to_json(orient="records", lines=True),
        FRAME.set_index("row_key").to_parquet(),
        gzip.compress(FRAME.to_csv(index=False).encode(), mtime=0),
        save_workbook(FRAME),
    ],
    ids=range(12),
)
def test_probabilities_are_read_in_the_order_of_the_keys(content):
    outputs, warnings = parse(content, BINARY)
    np.testing.assert_allclose(outputs, PROBABILITIES)
    assert warnings == []


@pytest.mark.parametrize(
    ("classes", "header"),
    [
        (["<=50K", ">50K"], "probability_..50K,probability_.50K"),
        (["<=50K", ">50K"], "X..50K,X.50K"),
        (["0", "1"], "X0,X1"),
    ],
)
def test_column_names_that_r_has_mangled_match_their_classes(classes, header):
    content = f"row_key,{header}\nra,0.875,0.125\nrb,0.25,0.75\nrc,0,1\n"
    np.testing.assert_allclose(parse(content, classes)[0], PROBABILITIES)


def test_unnamed_pandas_column_has_labels_and_not_the_probabilities_of_class_0():
    content = pd.Series([1, 0, 1], pd.Index(KEYS, name="row_key")).to_csv()
    assert parse(content, ["0", "1"])[0].argmax(axis=1).tolist() == [1, 0, 1]


@pytest.mark.parametrize("name", ["prediction", "Y", "anything"])
def test_labels_become_certain_probabilities_with_a_warning(name):
    outputs, [warning] = parse(f"row_key,{name}\nra,2.0\nrb,0\nrc,1\n", THREE_CLASSES)
    assert outputs.tolist() == [[0, 0, 1], [1, 0, 0], [0, 1, 0]]
    assert "no probabilities" in warning


@given(st.integers(0, 100), st.integers(2, 9), st.sampled_from([2, 17]))
def test_rounded_probabilities_in_any_order_are_accepted(seed, class_count, decimals):
    generator, keys = np.random.default_rng(seed), [f"r{index}" for index in range(20)]
    classes = [f"class {index}" for index in range(class_count)]
    expected = generator.dirichlet(np.ones(class_count), len(keys))
    frame = pd.DataFrame(expected, pd.Index(keys, name="row_key"), classes).round(decimals)
    frame = frame.sample(frac=1, random_state=seed).sample(frac=1, axis=1, random_state=seed)
    outputs, _ = parse(frame.add_prefix("probability_").to_csv(), classes, keys)
    np.testing.assert_allclose(outputs, expected, atol=max(5 * 10.0**-decimals, 1e-12))
    np.testing.assert_allclose(outputs.sum(axis=1), 1)


def test_regression_values_are_read():
    content = "row_key,age,prediction\nrb,1,-2.5\nra,2,1e3\nrc,3,0\n"
    assert parse(content, REGRESSION)[0].tolist() == [1000, -2.5, 0]


@pytest.mark.parametrize(
    ("classes", "lines", "expected_message"),
    [
        (BINARY, "id,probability ra,0 rb,0 rc,0", "no column 'row_key', only 'id'"),
        (BINARY, "row_key,prob_yes ra,0 rb,0", r"has 1 missing key \('rc'\)"),
        (BINARY, "row_key,prob_yes ra,0 rb,0 rc,0 rb,1", r"has 1 repeated key \('rb'\)"),
        (BINARY, "row_key,prob_yes ra,0 rb,0 rx,0", r"1 unknown key \('rx'\) and 1 missing"),
        (BINARY, "row_key,prob_yes ra,0 ,0 rc,0", "empty in 1 row, first in data row 2"),
        (BINARY, "row_key,prob_yes ra,0 rb,75 rc,0", "from 0 to 1.*got 75 for row_key='rb'"),
        (BINARY, "row_key,prob_yes ra,0 rb,0 rc,-0.3", "got -0.3 for row_key='rc'"),
        (BINARY, "row_key,prob_yes ra,NaN rb,0 rc,0", "requires a value.*row_key='ra'"),
        (BINARY, "row_key,prob_yes ra,inf rb,0 rc,0", "row_key='ra'"),
        (BINARY, "row_key,prob_yes ra,high rb,0 rc,0", "high"),
        (BINARY, "row_key,no,yes ra,0.5,0.5 rb,0.6,0.6 rc,0,1", "sum to 1, got 1.2"),
        (BINARY, "row_key,prob_cat ra,0 rb,0 rc,0", "names no class.*'probability_no'"),
        (BINARY, "row_key,prob_yes,proba_yes ra,0,0 rb,0,0 rc,0,0", "the same class"),
        (BINARY, "row_key,prediction ra,no rb,maybe rc,no", "no class of the target: 'maybe'"),
        (BINARY, "row_key,prediction ra,0.2 rb,0.7 rc,0.1", "Give probabilities in"),
        (BINARY, "row_key,age ra,1 rb,0 rc,1", "no column of predictions"),
        (BINARY, "row_key,probability ra,0.2 rb,0 rc,1", "not name its class.*'probability_no'"),
        (THREE_CLASSES, "row_key,Prob ra,0 rb,0 rc,0", "'Prob' does not name its class"),
        (THREE_CLASSES, "row_key,prob_0,prob_1 ra,0,1 rb,0,1 rc,0,1", "no probabilities for '2'"),
        (REGRESSION, "row_key,prediction ra,1 rb, rc,1", "requires a value.*row_key='rb'"),
        (REGRESSION, "row_key,prediction ra,1 rb,1e200 rc,1", "row_key='rb'"),
        (REGRESSION, "row_key,a,b ra,1,1 rb,1,1 rc,1,1", "in a column 'prediction'"),
    ],
)
def test_invalid_file_gets_an_error_that_names_the_cause(classes, lines, expected_message):
    with pytest.raises(InvalidInput, match=expected_message):
        parse(lines.replace(" ", "\n"), classes)
