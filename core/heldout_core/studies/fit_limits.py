"""The resource limits of one fit and of a run. They also apply to fits planned from results."""

from collections.abc import Sequence

from heldout_core import limits
from heldout_core.errors import InvalidInput
from heldout_core.fitting.fit import Fit
from heldout_core.studies.context import StudyContext


def check_run_totals(fits: Sequence[Fit], context: StudyContext) -> None:
    if len(fits) > limits.FITS:
        raise InvalidInput(
            f"studies has at least {len(fits):,} fits, and a run may have "
            f"{limits.FITS:,}. Split the studies into several runs.",
            "studies",
        )
    parameter_count = sum(_count_stored_parameters(fit, context) for fit in fits)
    if parameter_count > limits.RUN_PARAMETERS:
        raise InvalidInput(
            f"studies would store {parameter_count:,} parameters, and a run may store "
            f"{limits.RUN_PARAMETERS:,}. Use fewer or smaller models.",
            "studies",
        )
    cell_count = sum(count_prediction_cells(fit, context) for fit in fits)
    if cell_count > limits.PREDICTION_CELLS:
        raise InvalidInput(
            f"studies would store {cell_count:,} predicted values, and a run may store "
            f"{limits.PREDICTION_CELLS:,}. Lower search_budget, or use fewer searches.",
            "studies",
        )


def count_prediction_cells(fit: Fit, context: StudyContext) -> int:
    if not fit.stores_predictions:
        return 0
    if fit.model.is_external:
        # It also stores outputs for its training rows, and the few test rows are not counted.
        row_count = context.get_problem_size(fit).row_count + context.count_scored_rows(fit)
        return row_count * max(context.class_count, 1)
    fold_size = context.count_source_rows(fit) // (fit.sampling.folds or 1)
    return fold_size * max(len(fit.sampling.bagged_folds), 1) * max(context.class_count, 1)


def is_within_limits(fit: Fit, context: StudyContext) -> bool:
    try:
        check_fit(fit, context)
    except InvalidInput:
        return False
    return True


def check_fit(fit: Fit, context: StudyContext, is_degree_in_grid: bool = False) -> None:
    """Raise `InvalidInput` if `fit` does not suit the task or exceeds a resource limit."""
    if fit.dependencies:
        return
    size, config = context.get_problem_size(fit), fit.model.preprocessing_config
    cost = context.get_cost(fit)
    fit.model.check_task(context.classes)
    if fit.model.is_external:
        return
    available_row_count = fit.sampling.count_available_rows(context.count_source_rows(fit))
    if size.row_count < 1:
        raise InvalidInput(
            f"The early stopping split leaves no row to train on ({available_row_count} "
            "available). Set patience to null."
        )
    if (epoch_count := cost.get_max_epochs()) > limits.EPOCHS:
        raise InvalidInput(
            f"updates corresponds to {epoch_count:,} epochs, and the limit is {limits.EPOCHS:,}. "
            "Lower updates or batch_size."
        )
    term_count = cost.count_terms()
    if is_degree_in_grid:
        field_path = "grid.degree"
    else:
        field_path = "model.degree" if config.degree > 1 else "model"
    if term_count > limits.TERMS:
        raise InvalidInput(
            f"degree={config.degree} on {size.column_count:,} columns gives {term_count:,} terms, "
            f"and the limit is {limits.TERMS:,}. Lower degree or use fewer features.",
            field_path,
        )
    row_count = available_row_count + context.count_scored_rows(fit)
    if row_count * term_count > limits.MATRIX_CELLS:
        raise InvalidInput(
            f"{row_count:,} rows of {term_count:,} terms exceed the limit of "
            f"{limits.MATRIX_CELLS:,} cells. Lower degree, set train_size or use fewer features.",
            field_path,
        )
    if (parameter_count := cost.count_parameters()) > limits.PARAMETERS:
        raise InvalidInput(
            f"model has {parameter_count:,} parameters, and the limit is {limits.PARAMETERS:,}. "
            "Use a smaller model.",
            "model",
        )
    if (stored_count := _count_stored_parameters(fit, context)) > limits.STORED_PARAMETERS:
        raise InvalidInput(
            f"model.checkpoints would store {stored_count:,} parameters, and the limit is "
            f"{limits.STORED_PARAMETERS:,} stored parameters. Lower epochs or use a smaller model.",
            "model.checkpoints",
        )
    memory_bytes = _estimate_memory_bytes(fit, context, row_count, term_count)
    if memory_bytes > limits.MEMORY_BYTES:
        raise InvalidInput(
            f"A fit of model would need about {memory_bytes / 2**30:,.1f} GiB of memory, and the "
            f"limit is {limits.MEMORY_BYTES // 2**30} GiB. Lower train_size or batch_size, or use "
            "a smaller model.",
            "model",
        )


def _count_stored_parameters(fit: Fit, context: StudyContext) -> int:
    if fit.dependencies:
        return 0
    cost = context.get_cost(fit)
    return cost.count_parameters() * cost.count_stored_copies()


def _estimate_memory_bytes(fit: Fit, context: StudyContext, row_count: int, term_count: int) -> int:
    """Estimate the arrays that grow with the spec, for one fit. Only small fits are batched."""
    size, cost = context.get_problem_size(fit), context.get_cost(fit)
    float_count = (context.train_row_count + context.validation_row_count) * (
        size.feature_count or size.column_count
    )
    # Terms have a working copy; outputs a softmax and a gradient; weights an optimizer's state.
    float_count += 2 * row_count * term_count + 3 * row_count * max(size.class_count, 1)
    float_count += 4 * cost.count_parameters() + _count_stored_parameters(fit, context)
    return 8 * float_count + cost.estimate_working_bytes()
