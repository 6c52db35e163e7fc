import pytest

from heldout.model import Model
from heldout_core.access.accounts import LOCAL_CALLER
from heldout_core.readers.options import ReadOptions
from heldout_core.services import datasets, evaluations, models
from heldout_core.services.submission import submit_run
from heldout_core.studies.run_spec import RunSpec
from tests import support

LINEAR_STUDIES = [{"kind": "train", "model": {"family": "linear"}}]


@pytest.fixture
def train_model(backend):
    """Return a function that tests a linear model on a DataFrame or data set id, and loads it."""

    def train(data, caller=LOCAL_CALLER, **spec):
        if not isinstance(data, str):
            content = data if isinstance(data, bytes) else data.to_parquet()
            data = datasets.upload_dataset(backend, "table", content, ReadOptions()).id
        run_spec = RunSpec(dataset=data, target="label", studies=LINEAR_STUDIES, **spec)
        run_id = submit_run(backend, run_spec, caller)
        support.drain_queue(backend)
        request = evaluations.EvaluationRequest()
        [model_id] = evaluations.request_evaluation(backend, run_id, request).finalists
        support.drain_queue(backend)
        return Model(backend.files.load_export(*models.check_tested(backend, model_id)))

    return train
