"""Timing functions in this process."""

import statistics
import time

import torch
from joblib import cpu_count
from threadpoolctl import threadpool_limits

from heldout_core import parallel


def time_call(function):
    started_at = time.perf_counter()
    result = function()
    return time.perf_counter() - started_at, result


def time_with_best_thread_count(function, trial_count=3, calibration_function=None):
    """Return the times, thread count and result on one thread or all, whichever is faster.

    If passed, `calibration_function` is timed instead of `function` to select the thread count.
    """

    def time_with_threads(thread_count, timed_function):
        torch.set_num_threads(thread_count)
        with threadpool_limits(thread_count), parallel.set_thread_count(thread_count):
            return time_call(timed_function)

    first_trials = {
        thread_count: time_with_threads(thread_count, calibration_function or function)
        for thread_count in {1, cpu_count()}
    }
    best_thread_count = min(first_trials, key=lambda thread_count: first_trials[thread_count][0])
    trials = [] if calibration_function else [first_trials[best_thread_count]]
    trials += [
        time_with_threads(best_thread_count, function) for _ in range(trial_count - len(trials))
    ]
    return [seconds for seconds, _ in trials], best_thread_count, trials[0][1]


def format_timings(seconds):
    median_seconds = statistics.median(seconds)
    return (
        f"{median_seconds:.2f} s ({min(seconds):.2f} to {max(seconds):.2f}, {len(seconds)} tries)"
    )
