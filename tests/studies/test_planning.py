import pytest

from heldout_core.errors import InvalidInput
from heldout_core.fitting.fit import FitResult
from heldout_core.scheduling.grouping import plan_batches
from heldout_core.studies.averaging import Trial, average_trials
from heldout_core.studies.context import StudyContext
from heldout_core.studies.run_spec import RunSpec


def make_context(row_count=5000, column_count=16, class_count=7, mode="fast"):
    sizes = {
        "train_row_count": row_count,
        "max_fold_count": row_count,
        "validation_row_count": row_count // 5 + 1,
    }
    return StudyContext(
        run_id="r",
        seed=42,
        mode=mode,
        metric="loss",
        column_count=column_count,
        classes=[*map(str, range(class_count))],
        **sizes,
    )


def plan_fits(*studies):
    spec = RunSpec(dataset="d", studies=studies).resolve_defaults(make_context())
    return [fit for study in spec.studies for fit in study.plan(make_context(), {})]


@pytest.mark.parametrize("mode", ["fast", "full"])
@pytest.mark.parametrize(
    ("row_count", "column_count", "class_count", "degrees"),
    [
        (4, 1, 2, [1, 2, 3]),
        (105, 4, 3, [1, 2, 3]),
        (400, 30, 100, [1, 2]),
        (200, 5000, 2, None),
        (60_000, 784, 10, None),
        (700_000, 20, 26, ...),
    ],
)
def test_standard_studies_resolve_for_any_data_size(
    row_count, column_count, class_count, degrees, mode
):
    spec = RunSpec(dataset="d", mode=mode).resolve_defaults(
        make_context(row_count, column_count, class_count, mode)
    )
    studies = {study.name: study for study in spec.studies}
    assert studies.keys() >= {"baselines", "learning", "regularization", "mlp"}
    if degrees is ...:
        assert studies["capacity"].train_size < row_count / 5
    else:
        assert (studies["capacity"].grid["degree"] if "capacity" in studies else None) == degrees
    assert RunSpec.model_validate(spec.model_dump()) == spec


def test_identical_fits_are_deduplicated():
    linear = {"kind": "train", "model": {"family": "linear"}, "repeats": 5, "seeds": 5}
    fits = plan_fits(linear, {"kind": "baselines"}, linear | {"name": "part", "train_size": 100})
    assert len({fit.key for fit in fits}) == 3 + 5


def test_regularization_path_is_one_task_and_networks_are_split_across_cores():
    sweep = {"kind": "sweep", "model": {"family": "linear", "degree": 3}, "grid": {"C": [1, 2, 3]}}
    network_study = {"kind": "train", "model": {"family": "mlp", "hidden": [32]}, "repeats": 9}
    fits = plan_fits(sweep, network_study)
    tasks = plan_batches(fits, make_context(), core_count=2, device="cpu")
    assert sorted((task.fits[0].model.family, len(task.fits)) for task in tasks) == [
        ("linear", 3),
        ("mlp", 4),
        ("mlp", 5),
    ]
    assert [task.seconds for task in tasks] == sorted(
        (task.seconds for task in tasks), reverse=True
    )
    assert plan_batches(fits[::-1], make_context(), core_count=2, device="cpu") == tasks


@pytest.mark.parametrize(
    ("device", "repeats", "queue"), [("auto", 1, "cpu"), ("auto", 50, "gpu"), ("cuda", 1, "gpu")]
)
def test_gpu_queue_receives_only_large_or_explicit_cuda_network_batches(device, repeats, queue):
    network_study = {"kind": "train", "model": {"family": "mlp"}, "repeats": repeats}
    tasks = plan_batches(
        plan_fits(network_study, {"kind": "baselines"}), make_context(), core_count=2, device=device
    )
    queues = {(fit.model.family == "mlp", task.queue) for task in tasks for fit in task.fits}
    assert queues == {(True, queue), (False, "cpu")}


def test_auto_keeps_networks_on_the_cpu_where_its_cores_are_faster():
    def get_queues(core_count, repeats, **settings):
        study = {"kind": "train", "model": {"family": "mlp", **settings}, "repeats": repeats}
        tasks = plan_batches(plan_fits(study), make_context(), core_count, "auto")
        return {task.queue for task in tasks}

    assert get_queues(2, 1, hidden=[4], epochs=2000) == {"cpu"}
    assert (get_queues(2, 50), get_queues(64, 50)) == ({"gpu"}, {"cpu"})


def test_single_large_fit_uses_all_cores():
    large_study = {"kind": "train", "model": {"family": "mlp", "hidden": [512, 512]}}
    for repeats, expected_threads in (1, [4]), (4, [1] * 4):
        tasks = plan_batches(
            plan_fits(large_study | {"repeats": repeats}),
            make_context(),
            core_count=4,
            device="cpu",
        )
        assert [task.threads for task in tasks] == expected_threads


@pytest.mark.parametrize(
    ("sizes", "model", "expected_message"),
    [
        ((2, 3, 2), {"family": "mlp"}, "no row to train on"),
        ((16_000, 40, 2), {"family": "linear", "degree": 3}, "19,201 rows of 12,340 terms"),
    ],
)
def test_fold_fits_and_refit_are_validated_at_submission(sizes, model, expected_message):
    spec = RunSpec(dataset="d", studies=[{"kind": "train", "model": model, "folds": 2}])
    with pytest.raises(InvalidInput, match=expected_message):
        spec.resolve_defaults(make_context(*sizes))


def test_fits_from_different_devices_are_averaged():
    fits = plan_fits({"kind": "train", "model": {"family": "mlp"}, "seeds": 2})
    metrics = [{"train_size": 9, "device": "cpu"}, {"train_size": 9, "device": "cuda"}]
    results = [FitResult(state="fitted", metrics=values) for values in metrics]
    trials = [Trial(fit, "id", {}, result) for fit, result in zip(fits, results, strict=True)]
    assert average_trials(trials)["device"] == "cpu, cuda"
