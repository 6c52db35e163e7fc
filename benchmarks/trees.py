"""`boosted_trees` against LightGBM called directly, with the same settings and rows.

python -m benchmarks.trees PANEL, where PANEL is as in `benchmarks.panel`.
"""

import sys
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
from sklearn.metrics import log_loss, root_mean_squared_error

from benchmarks.service import start_warm_service

STUDIES = [{"kind": "train", "model": {"family": "boosted_trees"}}]


def compute_lightgbm_error(frame, table):
    features = frame.drop(columns=[table.target, "part"])
    features = features.astype(dict.fromkeys(features.select_dtypes(exclude="number"), "category"))
    features.columns = [f"column_{index}" for index in range(features.shape[1])]
    train, validation, test = (
        (features[frame.part == part], frame[table.target][frame.part == part])
        for part in ("train", "validation", "test")
    )
    is_regression = table.task == "regression"
    model = (lightgbm.LGBMRegressor if is_regression else lightgbm.LGBMClassifier)(
        n_estimators=300,
        reg_lambda=1,
        min_data_in_bin=1,
        min_data_per_group=min(100, len(train[0]) // 4),
        early_stopping_round=10,
        n_jobs=1,
        verbosity=-1,
    ).fit(*train, eval_X=validation[0], eval_y=validation[1])
    if is_regression:
        return root_mean_squared_error(test[1], model.predict(test[0]))
    return log_loss(test[1], model.predict_proba(test[0]))


def main():
    panel, ratios = Path(sys.argv[1]), []
    with start_warm_service("iris") as client:
        for table in pd.read_csv(panel / "tables.csv").itertuples():
            train, test = (
                pd.read_csv(panel / table.name / f"{part}.csv") for part in ("train", "test")
            )
            is_validation = np.random.default_rng(0).random(len(train)) < 0.2
            train["part"] = np.where(is_validation, "validation", "train")
            frame = pd.concat([train, test.assign(part="test")], ignore_index=True)
            fields = {"task": table.task, "split": {"column": "part"}, "studies": STUDIES}
            row = (
                client.run(frame, table.target, progress=False, **fields).evaluate().table().iloc[0]
            )
            error = row.test_rmse if table.task == "regression" else row.test_loss
            ratios.append(error / compute_lightgbm_error(frame, table))
            print(f"{table.name}: {ratios[-1]:.4f} times LightGBM's test error")
    print(f"median {np.median(ratios):.4f}, highest {max(ratios):.4f}")


if __name__ == "__main__":
    main()
