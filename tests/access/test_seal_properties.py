"""Stateful test of the seal: random API calls by several users, against a reference model."""

import copy
import tempfile
from collections import defaultdict
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pyarrow as pa
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from starlette.testclient import TestClient

from heldout_api.app import create_app
from heldout_core.access.accounts import create_tokens
from heldout_core.models.external.messages import decode_message, encode_message
from heldout_core.plotting import artifacts
from heldout_core.services.reader_pool import ReaderPool
from heldout_core.store.backup import create_backup, restore_backup
from heldout_core.store.records import ShareRecord
from tests import support

ADMINISTRATORS, STUDENTS = ("teacher", "assistant"), ("alice", "bob")
USERS = ADMINISTRATORS + STUDENTS
STUDIES = [{"kind": "train", "model": {"family": "linear"}}]
OWN_STUDIES = [
    {"kind": "train", "model": {"family": "external", "name": "own", "fingerprint": "0" * 16}}
]
# The tables have only `e` and `label` in common, which lets either be named the other's parent.
BASE = support.make_classification_frame(60, classes=2).round(4)
TABLES = [
    BASE,
    support.make_classification_frame(60, classes=2, seed=1)
    .round(4)
    .assign(e=BASE.e, label=BASE.label),
]
CLASSES = sorted(set(BASE.label))
VARIANTS = {
    "same": lambda frame: frame,
    "reordered": lambda frame: frame[::-1],
    "subset": lambda frame: frame[4:],
}
INDICES, CAPS = st.integers(0, 20), st.sampled_from([None, 0, 1, 2, 3])
SHARE_TERMS = st.fixed_dictionaries(
    {},
    optional={
        "max_looks": st.integers(0, 3),
        "users": st.sampled_from([None, ["alice"], ["bob"]]),
        "split": st.sampled_from([{"seed": 1}, {"seed": 2}]),
        "test_features": st.sampled_from([True, True, False]),
        "hide_test_scores": st.booleans(),
    },
)


@dataclass(frozen=True)
class Dataset:
    id: str
    owner: str
    table: int
    variant: str

    @property
    def frame(self):
        return VARIANTS[self.variant](TABLES[self.table])


@dataclass
class Run:
    id: str
    key: tuple
    dataset_id: str
    test_values: frozenset
    """Column `a` of the test rows."""
    model_id: str
    """The model of the run's study, or its latest uploaded one."""

    @property
    def user(self):
        return self.key[0]

    @property
    def is_shared(self):
        return self.key[1]


@dataclass
class Model:
    """Ledger keys are (user, whether the rows are shared with that user, index in TABLES)."""

    datasets: list = field(default_factory=list)
    audiences: dict = field(default_factory=dict)
    unevaluated_runs: list = field(default_factory=list)
    evaluated_runs: list = field(default_factory=list)
    looks: dict = field(default_factory=lambda: defaultdict(set))
    caps: dict = field(default_factory=dict)
    shares: dict = field(default_factory=dict)
    seen_values: dict = field(default_factory=lambda: defaultdict(set))
    """By student: column `a` of the training and validation rows of their runs on shares."""
    hidden_keys: set = field(default_factory=set)


def select_item(items, index):
    return items[index % len(items)]


def get_other_student(user):
    return "bob" if user == "alice" else "alice"


class SealMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.stack, self.file_numbers = ExitStack(), count()
        self.directory = Path(self.stack.enter_context(tempfile.TemporaryDirectory()))
        self.stack.enter_context(mock.patch.object(artifacts, "render_plot", return_value=b""))
        # Starting a reader process for each home would take most of the time.
        self.stack.enter_context(mock.patch.object(ReaderPool, "keep_warm", nullcontext))
        self.stack.enter_context(mock.patch.object(ReaderPool, "call", self.read_in_process))
        self.open_new_home()
        self.tokens = create_tokens(self.backend.database, ADMINISTRATORS, is_admin=True)
        self.tokens |= create_tokens(self.backend.database, STUDENTS)
        self.model, self.backup = Model(), None

    def teardown(self):
        self.stack.close()

    def open_new_home(self):
        home = self.directory / f"home{next(self.file_numbers)}"
        self.backend = self.stack.enter_context(support.open_backend(home))
        self.client = self.stack.enter_context(TestClient(create_app(self.backend, exposed=False)))

    def read_in_process(self, function, file, output=None):
        file.seek(0)
        result, content = function(self.backend, file.read())
        if output:
            output.write(content)
        return result

    def send_request(self, user, method, path, statuses, **options):
        headers = {"Authorization": f"Bearer {self.tokens[user]}"}
        response = self.client.request(method, f"/v1/{path}", headers=headers, **options)
        assert response.status_code in statuses, response.text
        return response

    def list_accessible(self):
        """(user, dataset, ledger key), for owners and for the students of shares."""
        return [
            (user, dataset, (user, user != dataset.owner, dataset.table))
            for dataset in self.model.datasets
            for user in (dataset.owner, *self.model.audiences.get(dataset.id, ()))
        ]

    def lower_cap(self, key, cap):
        if cap is not None:
            self.model.caps[key] = min(cap, self.model.caps.get(key, cap))

    def clear_caps(self, user, is_shared):
        """After an explicit call, which also affects any ledger merged through `parent`."""
        for table in range(len(TABLES)):
            self.model.caps.pop((user, is_shared, table), None)

    def get_sealed_values(self, student):
        """Column `a` of the test rows of every share that includes the student."""
        values = set()
        for dataset in self.model.datasets:
            if student in self.model.audiences.get(dataset.id, ()):
                [share] = support.read_records(self.backend, ShareRecord, dataset_id=dataset.id)
                test_ids = self.backend.files.load_split(share.split_digest)[2]
                is_test = np.isin(self.backend.files.load_row_ids(dataset.id), test_ids)
                assert is_test.sum() == share.sizes["test"] > 0
                values |= set(dataset.frame.a[is_test])
        return values

    @initialize(
        terms=SHARE_TERMS,
        variant=st.sampled_from(list(VARIANTS)),
        cap=CAPS,
        has_own_model=st.booleans(),
    )
    def start_class(self, terms, variant, cap, has_own_model):
        self.upload("teacher", 0, "same", None, None)
        self.upload("assistant", 0, variant, None, None)
        self.upload("alice", 0, "same", cap, None)
        self.upload("alice", 1, "same", None, None)
        defaults = {"test_features": True, "hide_test_scores": True, "max_looks": 2}
        self.share("teacher", 0, defaults | terms)
        self.run(0, evaluates=False, has_own_model=False)
        # Random steps alone rarely reach an entry with the models of two runs.
        self.download_rows_and_upload_predictions(0, is_complete=True)
        self.evaluate_across_runs(0, has_own_model)

    @rule(
        user=st.sampled_from(USERS),
        table=st.integers(0, 1),
        variant=st.sampled_from(list(VARIANTS)),
        cap=CAPS,
        parent_index=st.none() | INDICES,
    )
    def upload(self, user, table, variant, cap, parent_index):
        form, status = {} if cap is None else {"max_looks": cap}, 201
        accessible = [
            (dataset, key) for name, dataset, key in self.list_accessible() if name == user
        ]
        if parent_index is not None and accessible:
            parent, (_, is_shared, _) = select_item(accessible, parent_index)
            form["parent"], status = parent.id, 403 if is_shared else 201
        files = {"file": VARIANTS[variant](TABLES[table]).to_csv(index=False).encode()}
        response = self.send_request(user, "POST", "datasets", [status], files=files, data=form)
        if response.is_success:
            self.model.datasets.append(Dataset(response.json()["id"], user, table, variant))
            self.lower_cap((user, False, table), cap)

    @rule(user=st.sampled_from(ADMINISTRATORS), index=INDICES, terms=SHARE_TERMS)
    def share(self, user, index, terms):
        if not (
            datasets := [
                candidate for candidate in self.model.datasets if candidate.owner in ADMINISTRATORS
            ]
        ):
            return
        dataset, body = select_item(datasets, index), {"target": "label"} | terms
        response = self.send_request(
            user, "PUT", f"datasets/{dataset.id}/share", [200, 409], json=body
        )
        if response.is_success:
            share = self.model.shares[dataset.id] = response.json()["share"]
            audience = share["users"] or STUDENTS
            for name in terms.keys() & {"test_features", "hide_test_scores"}:
                assert share[name] == terms[name]
            if "users" in terms or dataset.id in self.model.audiences:
                previous = self.model.audiences.get(dataset.id)
                assert set(audience) == set(terms.get("users", previous) or STUDENTS)
            self.model.audiences[dataset.id] = audience
            for student in audience if "max_looks" in terms else ():
                self.clear_caps(student, is_shared=True)
                self.lower_cap((student, True, dataset.table), terms["max_looks"])
            if terms.get("hide_test_scores") is False:
                self.clear_hidden_keys(dataset.id)
            for student in audience:
                assert self.get_sealed_values(student).isdisjoint(self.model.seen_values[student])
                if share["hide_test_scores"]:
                    self.model.hidden_keys.add((student, True, dataset.table))

    def clear_hidden_keys(self, dataset_id):
        """Return the users of a release. It also affects any ledger merged through `parent`."""
        runs = self.model.unevaluated_runs + self.model.evaluated_runs
        users = {run.user for run in runs if run.is_shared and run.dataset_id == dataset_id}
        users.update(self.model.audiences.get(dataset_id, ()))
        self.model.hidden_keys = {key for key in self.model.hidden_keys if key[0] not in users}
        return users

    @precondition(lambda self: self.model.shares)
    @rule(user=st.sampled_from(["teacher", "alice"]), index=INDICES)
    def release_scores(self, user, index):
        dataset_id = select_item(list(self.model.shares), index)
        statuses = [200, 404] if user in ADMINISTRATORS else [403]
        response = self.send_request(user, "POST", f"datasets/{dataset_id}/score-release", statuses)
        if response.is_success:
            self.clear_hidden_keys(dataset_id)
            for run in self.model.evaluated_runs:
                if run.is_shared and run.dataset_id == dataset_id:
                    is_still_hidden = run.user in response.json()["still_hidden_from"]
                    assert self.are_scores_hidden(run) == is_still_hidden

    def are_scores_hidden(self, run):
        path = f"runs/{run.id}/test-evaluation"
        evaluation = self.send_request(run.user, "GET", path, [200]).json()
        assert evaluation["scores_hidden"] == (not evaluation["rows"])
        return evaluation["scores_hidden"]

    @precondition(lambda self: self.model.audiences)
    @rule(user=st.sampled_from(USERS), index=INDICES)
    def unshare(self, user, index):
        dataset_id = select_item(list(self.model.audiences), index)
        status = 204 if user in ADMINISTRATORS else 403
        if self.send_request(user, "DELETE", f"datasets/{dataset_id}/share", [status]).is_success:
            del self.model.audiences[dataset_id]

    @precondition(lambda self: self.model.datasets)
    @rule(index=INDICES, cap=CAPS, by_administrator=st.booleans())
    def set_cap(self, index, cap, by_administrator):
        user, dataset, key = select_item(self.list_accessible(), index)
        caller = "teacher" if by_administrator and user in STUDENTS else user
        path, status = f"datasets/{dataset.id}/ledger?user={user}", 200
        if key[1] and caller == user:
            status = 403
        if self.send_request(caller, "PATCH", path, [status], json={"max_looks": cap}).is_success:
            self.clear_caps(*key[:2])
            self.lower_cap(key, cap)

    @precondition(lambda self: self.model.datasets)
    @rule(
        index=INDICES, evaluates=st.sampled_from([True, True, False]), has_own_model=st.booleans()
    )
    def run(self, index, evaluates, has_own_model):
        accessible = [entry for entry in self.list_accessible() if entry[0] in STUDENTS]
        entry = select_item(accessible or self.list_accessible(), index)
        if (run := self.start_run(*entry, has_own_model)) and evaluates:
            self.request_evaluation(run, run)

    @precondition(lambda self: self.model.unevaluated_runs)
    @rule(index=INDICES, has_own_model=st.booleans())
    def evaluate_across_runs(self, index, has_own_model):
        """Start a run on the data set of an earlier one, and evaluate the models of both."""
        other = select_item(self.model.unevaluated_runs + self.model.evaluated_runs, index)
        for user, dataset, key in self.list_accessible():
            is_same = (user, dataset.id) == (other.user, other.dataset_id)
            if is_same and (run := self.start_run(user, dataset, key, has_own_model)):
                self.request_evaluation(run, other)

    def start_run(self, user, dataset, key, has_own_model):
        """Return the finished run, or None if its share refuses an own model."""
        studies = OWN_STUDIES if has_own_model else STUDIES
        spec = {"dataset": dataset.id, "target": "label", "studies": studies}
        is_refused = has_own_model and key[1] and not self.is_handed_out(user, dataset.id)
        response = self.send_request(user, "POST", "runs", [403 if is_refused else 202], json=spec)
        if is_refused:
            return None
        run_id = response.json()["id"]
        test_values = frozenset(self.backend.files.load_sealed_rows(run_id).values[:, 0])
        support.drain_queue(self.backend)
        if has_own_model:
            self.complete_leased_fit(user, run_id, test_values)
            support.drain_queue(self.backend)
        results = self.send_request(user, "GET", f"runs/{run_id}/results", [200]).json()
        assert "test_loss" not in results["studies"]["train"]["rows"][0]
        model_id = results["studies"]["train"]["rows"][0]["model_id"]
        self.model.unevaluated_runs.append(Run(run_id, key, dataset.id, test_values, model_id))
        if key[1]:
            readable_values = pd.DataFrame(results["data"]["sample"]).a
            training_values = self.backend.files.load_unsealed_rows(run_id).values[:, 0]
            assert {*training_values} < {*dataset.frame.a}
            assert self.get_sealed_values(user).isdisjoint([*training_values, *readable_values])
            self.model.seen_values[user].update(training_values)
        return self.model.unevaluated_runs[-1]

    def is_handed_out(self, user, dataset_id):
        is_included = user in self.model.audiences.get(dataset_id, ())
        return is_included and self.model.shares[dataset_id]["test_features"]

    def complete_leased_fit(self, user, run_id, test_values):
        """Act as the client of an own estimator. The invariant checks that this spends no look."""
        path = f"runs/{run_id}"
        self.send_request(get_other_student(user), "POST", f"{path}/leases", [404], json={})
        content = self.send_request(user, "GET", f"{path}/feature-table", [200]).content
        table = pa.ipc.open_stream(content).read_pandas()
        claim = self.send_request(user, "POST", f"{path}/leases", [200], json={})
        header, arrays = decode_message(claim.content)
        [job] = header["jobs"]
        values = {part: table.a[arrays.pop(f"0.{part}.indices")] for part in job["parts"]}
        assert {*table} <= {*"abcde"}
        assert {*values["test"]} == test_values - {*values["train"], *values["scored"]}
        assert {name: len(array) for name, array in arrays.items()} == {
            "0.labels": len(values["train"])
        }
        outputs = {part: np.eye(2)[(cells > 0).astype(int)] for part, cells in values.items()}
        message = encode_message({"lease_id": job["lease_id"], "seconds": 0}, outputs)
        for status in 204, 409:
            self.send_request(user, "POST", f"{path}/leases/complete", [status], content=message)

    @precondition(lambda self: self.model.unevaluated_runs)
    @rule(index=INDICES, is_complete=st.sampled_from([True, True, False]))
    def download_rows_and_upload_predictions(self, index, is_complete):
        """The invariant checks that neither spends a look."""
        run = select_item(self.model.unevaluated_runs, index)
        is_refused = run.is_shared and not self.is_handed_out(run.user, run.dataset_id)
        path, statuses = f"runs/{run.id}", [403 if is_refused else 200]
        self.send_request(get_other_student(run.user), "GET", f"{path}/unlabelled-rows", [404])
        self.send_request(run.user, "GET", f"{path}/feature-table", statuses)
        training, unlabelled = (
            self.send_request(run.user, "GET", f"{path}/{table}-rows", statuses)
            for table in ("training", "unlabelled")
        )
        if not unlabelled.is_success:
            return
        training, unlabelled = pd.DataFrame(training.json()), pd.DataFrame(unlabelled.json())
        assert {*unlabelled} <= {"row_key", *"abcde"}
        assert run.test_values <= {*unlabelled.a} - {*training.a}
        predictions = unlabelled[["row_key"]].assign(
            prediction=np.where(unlabelled.a > 0, *CLASSES)
        )
        file = {"file": predictions[int(not is_complete) :].to_csv(index=False).encode()}
        status = 201 if is_complete else 422
        response = self.send_request(run.user, "POST", f"{path}/models", [status], files=file)
        if response.is_success:
            run.model_id = response.json()["id"]

    @precondition(lambda self: self.model.unevaluated_runs)
    @rule(index=INDICES, other_index=st.none() | INDICES)
    def evaluate(self, index, other_index):
        """Evaluate a run's model, with that of any other run if `other_index` is given."""
        run = other = select_item(self.model.unevaluated_runs, index)
        if other_index is not None:
            other = select_item(
                self.model.unevaluated_runs + self.model.evaluated_runs, other_index
            )
        self.request_evaluation(run, other)

    def request_evaluation(self, run, other):
        is_exhausted = len(self.model.looks[run.key]) >= self.model.caps.get(run.key, np.inf)
        is_seen = run.is_shared and bool(run.test_values & self.model.seen_values[run.user])
        is_comparable = (other.key[:2], other.test_values) == (run.key[:2], run.test_values)
        statuses = [409] if other is run else [409, 422]
        if is_comparable and not (is_exhausted or is_seen):
            statuses.append(202)
        path, body = f"runs/{run.id}/test-evaluation", {"models": [run.model_id, other.model_id]}
        response = self.send_request(run.user, "POST", path, statuses, json=body)
        if response.is_success:
            support.drain_queue(self.backend)
            self.model.looks[run.key].add(run.id)
            self.model.unevaluated_runs.remove(run)
            self.model.evaluated_runs.append(run)
        elif response.status_code == 409:
            assert response.json()["type"].endswith("conflict" if is_seen else "looks-exhausted")

    @precondition(lambda self: self.model.evaluated_runs)
    @rule(index=INDICES, by_administrator=st.booleans())
    def delete_run(self, index, by_administrator):
        run = select_item(self.model.evaluated_runs, index)
        status = 403 if run.is_shared and not by_administrator else 204
        caller = "teacher" if by_administrator else run.user
        if self.send_request(caller, "DELETE", f"runs/{run.id}", [status]).is_success:
            self.model.evaluated_runs.remove(run)

    @precondition(lambda self: self.model.datasets)
    @rule(index=INDICES)
    def delete_dataset(self, index):
        dataset = select_item(self.model.datasets, index)
        status = 409 if dataset.id in self.model.audiences else 204
        if self.send_request(
            dataset.owner, "DELETE", f"datasets/{dataset.id}", [status]
        ).is_success:
            self.model.datasets.remove(dataset)

    @rule()
    def back_up_or_restore(self):
        if self.backup is None:
            create_backup(self.backend, file := self.directory / f"{next(self.file_numbers)}.zip")
            self.backup = file, copy.deepcopy(self.model)
        else:
            self.open_new_home()
            restore_backup(self.backend, self.backup[0])
            self.model, self.backup = self.backup[1], None

    @invariant()
    def check_hidden_scores(self):
        for run in self.model.evaluated_runs:
            if run.key in self.model.hidden_keys or not run.is_shared:
                assert self.are_scores_hidden(run) == run.is_shared

    @invariant()
    def check_looks_and_caps(self):
        for user, dataset, key in self.list_accessible():
            ledger = self.send_request(user, "GET", f"datasets/{dataset.id}/ledger", [200]).json()
            run_ids = {look["run_id"] for look in ledger["looks"]}
            user_run_ids = {
                run_id
                for look_key, ids in self.model.looks.items()
                if look_key[:2] == key[:2]
                for run_id in ids
            }
            assert self.model.looks[key] <= run_ids <= user_run_ids
            cap = np.inf if ledger["max_looks"] is None else ledger["max_looks"]
            assert cap <= self.model.caps.get(key, np.inf)
            self.lower_cap(key, ledger["max_looks"])


TestSeal = SealMachine.TestCase
TestSeal.settings = settings(
    max_examples=10,
    stateful_step_count=25,
    suppress_health_check=list(HealthCheck),
    # Shrinking replays hundreds of services. The failing steps are printed as they are.
    phases=[Phase.generate],
)
