"""The fastest public solver that reaches given objectives along a regularization path."""

import multiprocessing
import time
import warnings
from dataclasses import dataclass
from statistics import median

import numpy as np
import pandas as pd
from glmnet import GaussNet, LogNet, MultiClassNet
from glmnet.paths.fastnet import FastNetControl
from joblib import cpu_count
from scipy.special import log_softmax
from sklearn.linear_model import LogisticRegression, lasso_path, ridge_regression
from threadpoolctl import threadpool_limits

# The peer may end this far above Heldout's objective, relatively.
OBJECTIVE_TOLERANCE = 1e-5
TOLERANCES = [1e-3, 1e-4, 1e-5, 1e-6, 1e-7, 1e-8]


@dataclass(frozen=True)
class RegularizationPath:
    train: pd.DataFrame
    validation: pd.DataFrame
    penalty: str
    c_values: list[float]  # ascending
    scaled: bool = True

    @property
    def is_regression(self):
        return self.train.y.dtype.kind == "f"

    def build_arrays(self, dtype):
        """Features and labels for training, and for validation."""
        all_rows = pd.concat([self.train, self.validation])
        x, train_count = pd.get_dummies(all_rows.drop(columns="y")).to_numpy(dtype), len(self.train)
        if self.scaled:
            standard_deviations = x[:train_count].std(axis=0)
            x = (x - x[:train_count].mean(axis=0)) / np.where(
                standard_deviations > 0, standard_deviations, 1
            )
        if self.is_regression:
            y = ((all_rows.y - self.train.y.mean()) / self.train.y.std(ddof=0)).to_numpy(dtype)
        else:
            y = pd.factorize(all_rows.y, sort=True)[0]
        return (x[:train_count], y[:train_count]), (x[train_count:], y[train_count:])


def _make_logistic_solver(solver):
    def solve(x, y, path, tolerance):
        model = LogisticRegression(
            solver=solver,
            l1_ratio=int(path.penalty == "l1"),
            tol=tolerance,
            max_iter=10_000,
            warm_start=True,
            # liblinear penalizes the intercept, less so the larger its feature.
            intercept_scaling=100,
        )
        for c in path.c_values:
            model.set_params(alpha=1 / c).fit(x, y)
            yield model.coef_.copy(), model.intercept_.copy()

    return solve


def _solve_ridge(x, y, path, _tolerance):
    """As one problem with a target for each strength, so that they share the Gram matrix."""
    targets = np.repeat(y[:, None], len(path.c_values), axis=1)
    weights = ridge_regression(x, targets, 1 / np.array(path.c_values), solver="cholesky")
    return [(row[None], np.zeros(1)) for row in weights]


def _solve_lasso(x, y, path, tolerance):
    alphas = 1 / (np.array(path.c_values) * len(y))
    weights = lasso_path(x, y, alphas=alphas, tol=tolerance, max_iter=10**6)[1]
    return [(row[None], np.zeros(1)) for row in weights.T]


def _solve_glmnet(x, y, path, tolerance):
    estimator_class = GaussNet if path.is_regression else LogNet if y.max() == 1 else MultiClassNet
    model = estimator_class(
        lambda_values=1 / (np.array(path.c_values) * len(y)),
        alpha=float(path.penalty == "l1"),
        standardize=False,
        control=FastNetControl(thresh=tolerance * 1e-3, maxit=10**7, fdev=0, devmax=1),
    ).fit(x, y)
    for weights, intercepts in zip(model.coefs_, model.intercepts_, strict=True):
        yield weights.reshape(x.shape[1], -1).T, np.atleast_1d(intercepts)


COORDINATE_SOLVERS = "newton-cd-gram", "newton-cd"
LOGISTIC_SOLVERS = "lbfgs", "newton-cholesky", "newton-cg", "liblinear", "saga", *COORDINATE_SOLVERS
SOLVERS = {name: _make_logistic_solver(name) for name in LOGISTIC_SOLVERS}
SOLVERS |= {"ridge": _solve_ridge, "lasso_path": _solve_lasso, "glmnet": _solve_glmnet}


def _list_candidates(path):
    both_dtypes = np.float32, np.float64
    if path.is_regression:
        dtypes_by_solver = (
            {"ridge": both_dtypes}
            if path.penalty == "l2"
            else {"lasso_path": both_dtypes, "glmnet": [float]}
        )
    elif path.penalty == "l2":
        dtypes_by_solver = {
            "lbfgs": both_dtypes,
            "newton-cholesky": both_dtypes,
            "newton-cg": both_dtypes,
            "glmnet": [float],
        }
        dtypes_by_solver |= dict.fromkeys(COORDINATE_SOLVERS, both_dtypes)
    else:
        dtypes_by_solver = {"glmnet": [float]} | dict.fromkeys(COORDINATE_SOLVERS, both_dtypes)
        dtypes_by_solver |= {"saga": [np.float32]}
        dtypes_by_solver |= {"liblinear": [float]} if path.train.y.nunique() == 2 else {}
    return [(name, dtype) for name, dtypes in dtypes_by_solver.items() for dtype in dtypes]


def _compute_scores(weights, intercepts, x, y):
    """The loss, and the accuracy or the mean absolute error."""
    outputs = weights @ x.T + intercepts[:, None].astype(weights.dtype)
    if y.dtype.kind == "f":
        return np.square(outputs[0] - y).mean() / 2, np.abs(outputs[0] - y).mean()
    logits = np.vstack([np.zeros_like(outputs), outputs]) if len(outputs) == 1 else outputs
    loss = -log_softmax(logits, axis=0)[y, np.arange(len(y))].mean()
    return loss, (logits.argmax(axis=0) == y).mean()


def _time_path_fit(path, name, dtype, tolerance):
    started_at = time.perf_counter()
    train, validation = path.build_arrays(dtype)
    solutions = list(SOLVERS[name](*train, path, tolerance))
    for solution in solutions:
        _compute_scores(*solution, *train), _compute_scores(*solution, *validation)
    return time.perf_counter() - started_at, solutions


def _run_trials(path, candidate, thread_count, trial_count, result_queue):
    warnings.simplefilter("ignore")
    with threadpool_limits(thread_count):
        for _ in range(trial_count):
            result_queue.put(_time_path_fit(path, *candidate))


def _run_with_timeout(timeout, path, candidate, thread_count=1, trial_count=1):
    """Return the times and solutions from a child process, or None if a trial exceeds `timeout`."""
    context, trials = multiprocessing.get_context("fork"), []
    result_queue = context.Queue()
    child = context.Process(
        target=_run_trials, args=(path, candidate, thread_count, trial_count, result_queue)
    )
    child.start()
    try:
        for _ in range(trial_count):
            trials.append(result_queue.get(timeout=timeout + 0.2))
    except multiprocessing.queues.Empty:
        return None
    finally:
        child.kill()
        child.join()
    return [elapsed for elapsed, _ in trials], trials[0][1]


def find_fastest_peer(path, objectives, timeout):
    """The best median time and its solver, or `timeout` and None if none is that fast."""
    train, seconds_by_candidate = path.build_arrays(np.float64)[0], {}

    def compute_objective(weights, intercepts, c):
        weights = weights.astype(float)
        penalty = np.abs(weights).sum() if path.penalty == "l1" else np.square(weights).sum() / 2
        return _compute_scores(weights, intercepts, *train)[0] + penalty / (c * len(train[1]))

    def reaches_objectives(solutions):
        peer_objectives = [
            compute_objective(*solution, c)
            for solution, c in zip(solutions, path.c_values, strict=False)
        ]
        is_complete = len(peer_objectives) == len(objectives)
        return is_complete and np.all(
            np.array(peer_objectives) <= (1 + OBJECTIVE_TOLERANCE) * np.array(objectives)
        )

    for name, dtype in _list_candidates(path):
        for tolerance in TOLERANCES:
            trial_timeout = min(
                [timeout, *(1.2 * seconds for seconds in seconds_by_candidate.values())]
            )
            if not (
                measurement := _run_with_timeout(
                    trial_timeout, path, (name, dtype, tolerance), cpu_count()
                )
            ):
                break
            if reaches_objectives(measurement[1]):
                seconds_by_candidate[name, dtype, tolerance] = measurement[0][0]
                break
    median_seconds = {
        (candidate, thread_count): median(measurement[0])
        for candidate in seconds_by_candidate
        if seconds_by_candidate[candidate] <= 1.2 * min(seconds_by_candidate.values())
        for thread_count in {1, cpu_count()}
        if (
            measurement := _run_with_timeout(
                timeout, path, candidate, thread_count, 3 if trial_timeout < 10 else 1
            )
        )
    }
    if not median_seconds:
        return timeout, None
    (name, dtype, tolerance), thread_count = fastest = min(median_seconds, key=median_seconds.get)
    return median_seconds[
        fastest
    ], f"{name}, {np.dtype(dtype).name}, tol {tolerance:g}, {thread_count} thread(s)"
