"""The model family in docs/architecture.md, added as the page says."""

import json
import subprocess
import sys
from pathlib import Path

from sklearn.neighbors import NearestCentroid
from sklearn.preprocessing import StandardScaler

from heldout_core.models import families
from tests.docs.markdown import extract_code_blocks
from tests.support import ROOT

IMPORTS = """
from dataclasses import dataclass
from typing import Literal

import numpy as np
from pydantic import Field
from scipy.spatial.distance import cdist
from scipy.special import softmax

from heldout_core.arrays import Floats
from heldout_core.models.base import Model, ModelSpec, TrainingResult
from heldout_core.models.cost import Cost
from heldout_core.models.family import Family
"""
SCRIPT = """
import json, sys
from pathlib import Path

import heldout_core.models

# The new subpackage and the edited registry take precedence over the installed files.
heldout_core.models.__path__.insert(0, sys.argv[1])

from heldout_core.services import evaluations, models
from heldout_core.services.submission import submit_run
from heldout_core.store.records import EvaluationRecord
from heldout_core.studies.run_spec import RunSpec
from tests import support

sweep = {"kind": "sweep", "model": {"family": "centroid"}, "grid": {"temperature": [1, 3]}}
with support.open_backend(Path(sys.argv[1]) / "home") as backend:
    run_id = submit_run(backend, RunSpec(dataset="iris", studies=[sweep]))
    support.drain_queue(backend)
    evaluations.request_evaluation(backend, run_id, evaluations.EvaluationRequest())
    support.drain_queue(backend)
    [evaluation] = support.read_records(backend, EvaluationRecord)
    rows = backend.files.load_unsealed_rows(run_id)
    exported = models.load_tested_export(backend, evaluation.finalists[0]).predictor
    predicted = exported.predict(rows.values).argmax(axis=1)
    train = rows.values[rows.train].tolist(), rows.labels[rows.train].tolist()
    print(json.dumps([exported.model.family, *train, predicted[rows.train].tolist()]))
"""


def test_new_family_needs_one_subpackage_and_one_registry_entry(tmp_path):
    (subpackage := tmp_path / "centroid").mkdir()
    source = extract_code_blocks("docs/architecture.md", "python")[1]
    (subpackage / "family.py").write_text(IMPORTS + source)
    registry = Path(families.__file__).read_text()
    definition = "FAMILIES: list[Family[Any]] = ["
    import_line = "from heldout_core.models.centroid.family import CENTROID\n"
    (tmp_path / "families.py").write_text(
        registry.replace(definition, f"{import_line}{definition}CENTROID,")
    )
    output = subprocess.check_output([sys.executable, "-c", SCRIPT, tmp_path], cwd=ROOT)
    family, values, labels, predicted = json.loads(output)
    features = StandardScaler().fit_transform(values)
    assert family == "centroid"
    assert predicted == NearestCentroid().fit(features, labels).predict(features).tolist()
