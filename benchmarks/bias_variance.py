"""200 bootstrap rounds on Dry Bean through the service, against mlxtend with the same model.

Heldout's time is end to end, with the queue and the plot. mlxtend's is its one call.
"""

from statistics import median

from mlxtend.evaluate import bias_variance_decomp
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks import dry_bean, plain
from benchmarks.service import start_warm_service, time_runs
from benchmarks.timing import format_timings, time_with_best_thread_count

ROUND_COUNT, TRIAL_COUNT = 200, 3
SPEC = {
    "dataset": "dry-bean",
    "split": {"duplicates": "independent"},
    "studies": [{"kind": "bias_variance", "model": {"family": "linear"}, "repeats": ROUND_COUNT}],
}


def run_mlxtend(train, validation, round_count=ROUND_COUNT):
    """Return the mean error rate, which mlxtend decomposes instead of the Brier score."""
    model = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1500))
    return bias_variance_decomp(model, *train, *validation, num_rounds=round_count, random_seed=0)[
        0
    ]


def main():
    partitions = plain.split_rows(*dry_bean.load_arrays())
    with start_warm_service("dry-bean") as client:
        heldout_seconds, results = time_runs(client, SPEC, TRIAL_COUNT)
    peer_seconds, thread_count, error_rate = time_with_best_thread_count(
        lambda: run_mlxtend(*partitions), TRIAL_COUNT, lambda: run_mlxtend(*partitions, 5)
    )
    [row] = results[0]["studies"]["bias_variance"]["rows"]
    speedup = median(peer_seconds) / median(heldout_seconds)
    print(f"\n{ROUND_COUNT} rounds of bias and variance: {speedup:.1f} times as fast as mlxtend")
    print(f"  Heldout  {format_timings(heldout_seconds)}")
    print(f"  mlxtend  {format_timings(peer_seconds)}, threads: {thread_count}")
    heldout_error_rate = 1 - row["validation_accuracy"]
    print(f"  mean error rate: Heldout {heldout_error_rate:.4f}, mlxtend {error_rate:.4f}")
