import numpy as np
import pytest
from sqlalchemy import update

from heldout_core.scheduling import fairness, leases, schedule
from heldout_core.services.execution import TaskExecution
from heldout_core.services.submission import submit_run
from heldout_core.store.records import RunRecord, TaskRecord
from heldout_core.store.records.work import UsageRecord
from heldout_core.studies.run_spec import RunSpec
from heldout_worker.runner import Runner
from tests.support import BASELINES, call_in_write_session, open_backend, read_records


def enqueue_run(backend, owner, task_count):
    run_id = submit_run(backend, RunSpec(dataset="iris", studies=BASELINES))
    with backend.database.begin_write_session() as session:
        session.get_one(RunRecord, run_id).owner = owner
        for _ in range(task_count - len(read_records(backend, TaskRecord, run_id=run_id))):
            schedule.add_task(session, run_id, "fit")
    return run_id


def claim_next_tasks(backend, task_count, seconds_by_run=None):
    """Return the claimed tasks' run ids. Tasks complete only if `seconds_by_run` is passed."""
    run_ids = []
    for _ in range(task_count):
        with backend.database.begin_write_session() as session:
            task, run = leases.claim_task(session, fairness.select_next_task(session, "cpu"), 3600)
            if seconds_by_run:
                fairness.record_usage(session, run, seconds_by_run[run.id])
                session.delete(task)
        run_ids.append(run.id)
    return run_ids


def test_workers_are_shared_among_owners_then_among_runs(any_backend):
    first_run, second_run, other_owner_run = (
        enqueue_run(any_backend, owner, 9) for owner in ("many", "many", "few")
    )
    assert claim_next_tasks(any_backend, 7) == [
        first_run,
        other_owner_run,
        second_run,
        other_owner_run,
        first_run,
        other_owner_run,
        second_run,
    ]


@pytest.mark.parametrize("owner", ["large", "small"])
def test_small_run_completes_between_two_long_tasks(any_backend, owner):
    large_run, small_run = (
        enqueue_run(any_backend, "large", 50),
        enqueue_run(any_backend, owner, 10),
    )
    assert claim_next_tasks(any_backend, 12, {large_run: 60, small_run: 1}) == [
        large_run,
        *[small_run] * 10,
        large_run,
    ]


def test_small_runs_finish_sequentially_without_starving_large_run(backend):
    large_run, first_run, second_run, _ = (enqueue_run(backend, "", 3) for _ in range(4))
    assert (
        claim_next_tasks(backend, 7, {large_run: 60, first_run: 0.1, second_run: 0.1})[1:]
        == [first_run] * 3 + [second_run] * 3
    )
    earlier_time = UsageRecord.counted_at - 5 * fairness.HALF_LIFE_SECONDS
    call_in_write_session(
        backend,
        lambda session: session.execute(update(UsageRecord).values(counted_at=earlier_time)),
    )
    assert claim_next_tasks(backend, 1) == [large_run]


def test_long_fit_is_preempted_at_checkpoint_only_for_waiting_run(tmp_path, monkeypatch):
    with open_backend(tmp_path, turn_seconds=0) as backend:
        large_run, steps = enqueue_run(backend, "large", 5), []

        def train_until_preempted(task_execution):
            call_in_write_session(backend, fairness.record_usage, task_execution.run, 60)
            for step in range(9):
                if step == 3:
                    enqueue_run(backend, "small", 2)
                call_in_write_session(
                    backend, lambda session: session.execute(update(TaskRecord).values(ready_at=0))
                )
                steps.append(step)
                task_execution.checkpoint_store.save("stack", {"step": np.array([step])})

        monkeypatch.setattr(TaskExecution, "execute", train_until_preempted)
        Runner(backend, "cpu", "cpu").run_next_task()
        assert steps == [0, 1, 2, 3]
        assert backend.files.load_checkpoint(large_run, "stack")["step"] == 3
        assert {
            (task.failures, task.lease_until) for task in read_records(backend, TaskRecord)
        } == {(0, None)}
        assert claim_next_tasks(backend, 1) != [large_run]


def test_later_tasks_inherit_core_count(backend):
    submit_run(backend, RunSpec(dataset="iris", studies=BASELINES))
    call_in_write_session(
        backend, lambda session: session.execute(update(TaskRecord).values(cores=77))
    )
    runner, kinds_and_cores = Runner(backend, "cpu", "cpu"), set()
    while runner.run_next_task():
        kinds_and_cores |= {(task.kind, task.cores) for task in read_records(backend, TaskRecord)}
    assert ("study", 77) in kinds_and_cores
    assert {cores for _, cores in kinds_and_cores} == {77}
