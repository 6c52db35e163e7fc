"""The Dry Bean study as a plain script would do it, with scikit-learn and a DataLoader."""

import copy
import warnings
from itertools import product

import numpy as np
import torch
from sklearn.dummy import DummyClassifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score, f1_score
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures, StandardScaler
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def split_rows(features, labels):
    """Training and validation rows, each as (features, labels)."""
    x, holdout_x, y, holdout_y = train_test_split(
        features, labels, test_size=0.3, stratify=labels, random_state=42
    )
    x_val, _, y_val, _ = train_test_split(
        holdout_x, holdout_y, test_size=0.5, stratify=holdout_y, random_state=42
    )
    return (x, y), (x_val, y_val)


def run_study(features, labels, spec):
    """Runs the spec's fits. Returns the linear objectives in order, and the network's loss."""
    warnings.simplefilter("ignore", ConvergenceWarning)
    train, validation = split_rows(features, labels)
    _, capacity, learning_curve, regularization, mlp_study = spec["studies"]
    _compute_scores(DummyClassifier(strategy="most_frequent").fit(*train), *validation)
    fits = [(None, 1, 1, 0, "lbfgs")]
    fits += [
        (capacity.get("train_size"), degree, 10, 0, "lbfgs")
        for degree in capacity["grid"]["degree"]
    ]
    fits += [
        (None if train_size == "all" else train_size, 2, 1, 0, "lbfgs")
        for train_size in learning_curve["sizes"]
    ]
    fits += [
        (regularization.get("train_size"), 2, c, l1_ratio, "saga")
        for l1_ratio, c in product([1, 0], regularization["grid"]["C"])
    ]
    objectives = [_fit_linear(train, validation, *fit) for fit in fits]
    return objectives, _train_mlp(train, validation, mlp_study["model"])


def _compute_scores(model, x, y):
    probabilities = model.predict_proba(x)
    predicted = probabilities.argmax(axis=1)
    f1 = f1_score(y, predicted, average="macro")
    # Not clipped, since the objective is not.
    loss = -np.log(probabilities[np.arange(len(y)), y].clip(1e-300)).mean()
    return loss, accuracy_score(y, predicted), f1


def _fit_linear(train, validation, train_size, degree, c, l1_ratio, solver):
    x, y = train
    if train_size:
        x, _, y, _ = train_test_split(x, y, train_size=train_size, stratify=y, random_state=42)
    options = {"tol": 2e-3, "max_iter": 2500} if solver == "saga" else {"max_iter": 1500}
    model = make_pipeline(
        PolynomialFeatures(degree, include_bias=False),
        StandardScaler(),
        LogisticRegression(
            alpha=1 / c, l1_ratio=l1_ratio, solver=solver, random_state=42, **options
        ),
    ).fit(x, y)
    _compute_scores(model, *validation)
    weights = model[-1].coef_
    penalty = np.abs(weights).sum() if l1_ratio else np.square(weights).sum() / 2
    return _compute_scores(model, x, y)[0] + penalty / (c * len(y))


def _train_mlp(train, validation, settings):
    torch.manual_seed(42)
    scaler = StandardScaler().fit(train[0])
    (x, y), (x_val, y_val) = (
        (torch.tensor(scaler.transform(x), dtype=torch.float32), torch.tensor(y))
        for x, y in (train, validation)
    )
    model = nn.Sequential(
        nn.Linear(16, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 7)
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=1e-3)
    loader = DataLoader(TensorDataset(x, y), batch_size=128, shuffle=True)
    best_loss, best_state, epochs_without_improvement = np.inf, None, 0
    for _ in range(settings["epochs"]):
        for batch, targets in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(batch), targets).backward()
            optimizer.step()
        with torch.no_grad():
            loss = nn.functional.cross_entropy(model(x_val), y_val).item()
        if loss < best_loss - settings["min_delta"]:
            best_loss, best_state, epochs_without_improvement = (
                loss,
                copy.deepcopy(model.state_dict()),
                0,
            )
        elif (epochs_without_improvement := epochs_without_improvement + 1) >= settings["patience"]:
            break
    model.load_state_dict(best_state)
    return best_loss
