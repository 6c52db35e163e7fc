"""Runs that are executed in the test's own process, without an API."""

from heldout_core.readers.options import ReadOptions
from heldout_core.services.datasets import upload_dataset
from heldout_core.services.evaluations import EvaluationRequest, request_evaluation
from heldout_core.services.reports import load_digest, load_report_inputs
from heldout_core.services.submission import submit_run
from heldout_core.store.queries import find_run
from heldout_core.studies.run_spec import RunSpec
from tests.support import drain_queue


class InProcessRun:
    def __init__(self, backend, spec):
        self.backend = backend
        self.id = submit_run(backend, RunSpec.model_validate(spec))
        drain_queue(backend)

    @classmethod
    def from_frame(cls, backend, frame, **fields):
        content = frame.to_csv(index=False).encode()
        dataset = upload_dataset(backend, "t.csv", content, ReadOptions())
        return cls(backend, {"dataset": dataset.id, "target": "label"} | fields)

    def load_inputs(self):
        return self._load(load_report_inputs)

    def load_digest(self):
        return self._load(load_digest)

    def load_summary(self, name="diagnosis"):
        return self.load_inputs().studies[name].summary

    def evaluate(self, **request):
        request_evaluation(self.backend, self.id, EvaluationRequest(**request))
        drain_queue(self.backend)
        return self.load_inputs().evaluation

    def _load(self, load):
        with self.backend.database.begin_read_session() as session:
            return load(session, self.backend.files, find_run(session, self.id))
