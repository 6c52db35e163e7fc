"""Grouping of fits into tasks. It depends on the fits and the hardware, never on the load."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from heldout_core.fitting.fit import Fit
from heldout_core.parallel import MAX_THREADS
from heldout_core.studies.context import StudyContext

# Below this duration, scheduling overhead is a noticeable fraction of a task.
MIN_TASK_SECONDS = 0.1
COMPOSITION_SECONDS = 0.05
MIN_SPLIT_SECONDS = 0.5
# A group goes to the GPU if it is estimated to be this many times as fast there as on all cores.
MIN_GPU_SPEEDUP = 2
# Later points of a regularization path are warm-started from the previous optimum.
PATH_POINT_COST_FRACTION = 0.6
# No worker serves this queue. The API leases its tasks to the process of the run's owner.
EXTERNAL_QUEUE = "external"


@dataclass
class Batch:
    fits: list[Fit]
    seconds: float
    queue: str = "cpu"
    threads: int = 1


def group_fits(fits: Sequence[Fit], context: StudyContext) -> list[list[Fit]]:
    """Group fits that are cheaper to train together: a regularization path or a network stack.

    Fits with dependencies are omitted, since they only combine other fits.
    """
    groups: dict[Hashable, list[Fit]] = defaultdict(list)
    for fit in sorted((fit for fit in fits if not fit.dependencies), key=lambda fit: fit.key):
        cost = context.get_cost(fit)
        sampling_spec = None if cost.shares_across_rows else fit.sampling
        groups[cost.get_batching_key(), sampling_spec].append(fit)
    return list(groups.values())


def plan_batches(
    fits: Sequence[Fit], context: StudyContext, core_count: int, device: str
) -> list[Batch]:
    """Return one batch per task, the longest first.

    `device` is `auto` only if a GPU worker is alive.
    """
    external_batches = [
        Batch([fit], context.get_cost(fit).estimate_seconds(), EXTERNAL_QUEUE)
        for fit in fits
        if fit.model.is_external and not fit.dependencies
    ]
    batches = [
        batch
        for group in group_fits([fit for fit in fits if not fit.model.is_external], context)
        for batch in _split_group(group, context, core_count, device)
    ]
    composite_batches = [Batch([fit], COMPOSITION_SECONDS) for fit in fits if fit.dependencies]
    merged_batches: list[Batch] = []
    for batch in sorted(batches, key=lambda batch: -batch.seconds):
        last_batch = merged_batches[-1] if merged_batches else None
        if last_batch and last_batch.seconds < MIN_TASK_SECONDS and last_batch.queue == batch.queue:
            last_batch.fits += batch.fits
            last_batch.seconds += batch.seconds
        else:
            merged_batches.append(batch)
    # Give threads to a task that dominates the total time, or the other cores would be idle.
    if merged_batches and merged_batches[0].seconds >= 2 * sum(
        other.seconds for other in merged_batches[1:]
    ):
        fit = merged_batches[0].fits[0]
        if merged_batches[0].queue == "cpu" and context.get_cost(fit).benefits_from_threads():
            merged_batches[0].threads = min(core_count, MAX_THREADS)
    return composite_batches + merged_batches + external_batches


def _split_group(
    group: list[Fit], context: StudyContext, core_count: int, device: str
) -> list[Batch]:
    def estimate_seconds(fits: list[Fit]) -> float:
        return sum(context.get_cost(fit).estimate_seconds() for fit in fits)

    cost, total_seconds = context.get_cost(group[0]), estimate_seconds(group)
    uses_gpu = False
    if device != "cpu" and (gpu_seconds := cost.estimate_gpu_seconds(len(group))) is not None:
        usable_core_count = core_count if cost.benefits_from_threads() else len(group)
        cpu_seconds = total_seconds / min(core_count, usable_core_count)
        uses_gpu = device == "cuda" or MIN_GPU_SPEEDUP * gpu_seconds <= cpu_seconds
    max_group_size = cost.get_max_group_size("cuda" if uses_gpu else "cpu")
    if max_group_size is None:
        return [
            Batch(
                group,
                estimate_seconds(group[:1])
                + PATH_POINT_COST_FRACTION * estimate_seconds(group[1:]),
            )
        ]
    stack_count = math.ceil(len(group) / max_group_size)
    if not uses_gpu and total_seconds >= MIN_SPLIT_SECONDS:
        stack_count = min(len(group), core_count * math.ceil(stack_count / core_count))
    stacks = [group[start::stack_count] for start in range(stack_count)]
    return [Batch(stack, estimate_seconds(stack), "gpu" if uses_gpu else "cpu") for stack in stacks]
