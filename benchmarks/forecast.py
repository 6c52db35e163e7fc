"""Forecasts from a quarter of the training rows, against the loss measured on all of them.

Runs in this process. Tables that HELDOUT_DATASETS lacks are skipped and reported.
"""

from functools import partial

import pandas as pd
from sklearn import datasets
from threadpoolctl import threadpool_limits

from heldout_core.data.catalog import CATALOG
from heldout_core.data.preparation import prepare_table
from heldout_core.fitting.predictions import predict_scored_rows
from heldout_core.fitting.predictor import Predictor
from heldout_core.fitting.training import run_fits
from heldout_core.models.base import TrainingContext
from heldout_core.readers.files import read_file
from heldout_core.readers.table import Table
from heldout_core.services.submission import _build_study_context
from heldout_core.settings import Settings
from heldout_core.studies.run_spec import RunSpec
from heldout_core.studies.study import StudyInputs

SEEDS, FAMILIES, REPEATS = range(5), ("linear", "boosted_trees"), (1, 3)
MIN_RELATIVE_CHANGE = 0.05


def load_built_in(name, _seed):
    return CATALOG[name].load(Settings()), {"target": CATALOG[name].target}


def load_published(file, _seed, **spec):
    for directory in Settings().dataset_directories:
        if (path := directory / file).is_file():
            return read_file(path.read_bytes())[0], spec
    return None


def make_synthetic(generate, seed, **settings):
    x, y = generate(random_state=seed, **settings)
    frame = pd.DataFrame(x).add_prefix("x").assign(y=y if y.dtype.kind == "f" else y.astype(str))
    return Table.from_frame(frame), {"target": "y"}


REAL_DATASETS = {
    "breast-cancer": partial(load_built_in, "breast-cancer"),
    "digits": partial(load_built_in, "digits"),
    "wine": partial(load_built_in, "wine"),
    "credit-g": partial(load_published, "tables/credit-g.arff", target="class"),
    "wine quality": partial(
        load_published, "tables/winequality-white.csv", target="quality", task="regression"
    ),
    "parkinsons": partial(
        load_published,
        "tables/parkinsons_updrs.data",
        target="total_UPDRS",
        exclude=["motor_UPDRS"],
    ),
    "diabetes": partial(load_built_in, "diabetes"),
    "iris": partial(load_built_in, "iris"),
    "dry-bean": partial(load_published, "dry-bean/Dry_Bean_Dataset.arff", target="Class"),
    "bike": partial(
        load_published, "tables/bike-hour.csv", target="cnt", exclude=["casual", "registered"]
    ),
    "penguins": partial(load_published, "tables/penguins_raw.csv", target="Sex"),
    "soybean": partial(load_published, "tables/soybean.arff", target="class"),
}
make_clusters = partial(make_synthetic, datasets.make_classification)
SYNTHETIC_DATASETS = {
    "clusters": partial(make_clusters, n_samples=6000, n_features=20, n_informative=8, flip_y=0.05),
    "three classes": partial(
        make_clusters, n_samples=3000, n_features=12, n_informative=6, n_classes=3
    ),
    "moons": partial(make_synthetic, datasets.make_moons, n_samples=4000, noise=0.3),
    "plane": partial(
        make_synthetic, datasets.make_regression, n_samples=3000, n_features=30, noise=60
    ),
    "friedman 1": partial(make_synthetic, datasets.make_friedman1, n_samples=5000, noise=1.0),
    "friedman 3": partial(make_synthetic, datasets.make_friedman3, n_samples=3000, noise=0.1),
}
# The forecast's constants were chosen on the other tables, and on other seeds of those.
HELD_OUT_DATASETS = {
    "diabetes",
    "iris",
    "dry-bean",
    "bike",
    "penguins",
    "soybean",
    "moons",
    "friedman 3",
}


class InProcessRun:
    """One split of a table. Studies share its fits, as those of a run do."""

    def __init__(self, table, fields, seed):
        self.spec = RunSpec(dataset="table", seed=seed, split={"seed": seed}, **fields)
        prepared = prepare_table(table, self.spec)
        self.rows, self.context = prepared.unsealed, _build_study_context(self.spec, prepared)
        self.fit_results, self.arrays = {}, {}

    def run_learning_curve(self, **fields):
        spec = RunSpec(dataset="table", studies=[{"kind": "learning_curve"} | fields])
        [study] = spec.resolve_defaults(self.context).studies
        training_context = TrainingContext(self.context.class_count)
        while planned_fits := study.plan(self.context, self.fit_results):
            for fit, fit_result, arrays in run_fits(planned_fits[:1], self.rows, training_context):
                self.fit_results[fit.key], self.arrays[fit.key] = fit_result, arrays
        study_inputs = StudyInputs(self.fit_results, self, {})
        return study.summarize(self.context, study_inputs).result

    def load_predictions(self, fit):
        return predict_scored_rows(fit, self.load_predictor(fit), self.rows)

    def load_predictor(self, fit):
        return Predictor(fit.model, self.arrays[fit.key], self.rows.feature_schema)


def measure_forecasts(name, run):
    """Yield a record for each family and number of repeats."""
    for family in FAMILIES:
        model, quarter_row_count = {"family": family}, run.context.train_row_count // 4
        [full_size_row] = run.run_learning_curve(model=model, sizes=["all"]).rows
        for repeats in REPEATS:
            result = run.run_learning_curve(
                model=model, train_size=quarter_row_count, repeats=repeats
            )
            forecast = result.summary.forecast
            yield {
                "table": name,
                "family": family,
                "repeats": repeats,
                "declined": forecast.declined,
                "now": result.rows[-1].validation_loss,
                "full": full_size_row.validation_loss,
            } | (forecast.points[-1].model_dump() if forecast.points else {})


def compute_metrics(records):
    forecasts = records[records.declined.isna()]
    low, high = forecasts.validation_loss_low, forecasts.validation_loss_high
    error, naive_error = (
        (forecasts[name] / forecasts.full - 1).abs() for name in ("validation_loss", "now")
    )
    is_moving = (forecasts.full / forecasts.now - 1).abs() > MIN_RELATIVE_CHANGE
    return {
        "curves": len(records),
        "declined": f"{1 - len(forecasts) / len(records):.1%}",
        "covered": f"{forecasts.full.between(low, high).mean():.1%}",
        "moving": is_moving.sum(),
        "error / no change": f"{error[is_moving].median() / naive_error[is_moving].median():.2f}",
        "error elsewhere": f"{error[~is_moving].median():.1%}",
        "high / low": f"{(high / low).median():.2f}",
    }


def collect_records():
    records = []
    for name, load_table in (REAL_DATASETS | SYNTHETIC_DATASETS).items():
        for seed in SEEDS:
            if (loaded := load_table(seed)) is None:
                print(f"{name} is not in HELDOUT_DATASETS")
                break
            records += measure_forecasts(name, InProcessRun(*loaded, seed))
    return pd.DataFrame(records)


def print_report(records):
    for repeats, group in records.groupby("repeats"):
        subsets = {
            "all": group,
            "tables not tuned on": group[group.table.isin(HELD_OUT_DATASETS)],
            "real": group[group.table.isin(REAL_DATASETS)],
            "synthetic": group[group.table.isin(SYNTHETIC_DATASETS)],
        } | dict(list(group.groupby("family")))
        print(f"Forecasts from a quarter of the rows, repeats = {repeats}")
        print(
            pd.DataFrame(
                {name: compute_metrics(subset) for name, subset in subsets.items()}
            ).T.to_string()
        )


def main():
    with threadpool_limits(1):
        print_report(collect_records())
