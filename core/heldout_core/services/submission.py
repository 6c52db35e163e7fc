"""Run submission. Splitting and initial planning happen here, so that errors are immediate."""

import pandas as pd

from heldout_core.access import storage_quota
from heldout_core.access.accounts import LOCAL_CALLER, Caller
from heldout_core.arrays import find_unique
from heldout_core.data.image_encoding import PIXELS
from heldout_core.data.preparation import PreparedData
from heldout_core.data.synthetic import SYNTHETIC
from heldout_core.errors import Conflict, StorageExceeded, TooManyRuns
from heldout_core.models.trees.encoder import TreeEncoder
from heldout_core.scheduling import schedule
from heldout_core.scheduling.fairness import check_queue_limit
from heldout_core.schema import Row
from heldout_core.seal import ledger
from heldout_core.services import datasets, shared_runs
from heldout_core.services.feature_tables import list_withheld_columns
from heldout_core.services.grouping_columns import build_grouping
from heldout_core.services.idempotency import IdempotencyCallback, skip_recording
from heldout_core.services.image_encoders import choose_image_encoders
from heldout_core.services.original_cells import select_original_cells
from heldout_core.services.preparation import prepare_rows
from heldout_core.store.backend import Backend
from heldout_core.store.records import RunRecord, StudyRecord, generate_id
from heldout_core.studies.context import StudyContext
from heldout_core.studies.image_context import ImageContext
from heldout_core.studies.own_model import list_estimator_findings
from heldout_core.studies.run_spec import RunSpec


def submit_run(
    backend: Backend,
    spec: RunSpec,
    caller: Caller = LOCAL_CALLER,
    on_created: IdempotencyCallback = skip_recording,
) -> str:
    """Validate `spec`, split the data and queue the first tasks. Returns the run's id."""
    with backend.database.begin_read_session() as session:
        schedule.check_device(session, spec.device)
        check_queue_limit(session, caller.name)
    storage_quota.check_free_space(backend, caller.name)
    lineage = datasets.get_lineage(backend, spec.dataset, caller, "dataset")
    prepared, original_cells, ledger_ids, split_digest = _prepare_run_data(
        backend, spec, lineage, caller
    )
    prepared, images = choose_image_encoders(backend.settings, spec, prepared)
    spec = spec.resolve_metric(prepared.unsealed)
    context, preparation, rule = (
        _build_study_context(spec, prepared, images),
        _describe_preparation(prepared),
        prepared.rule,
    )
    resolved_fields = {name: preparation[name] for name in ("target", "task", "positive")} | {
        "split": rule.spec
    }
    spec = spec.resolve_defaults(
        context, lambda finding: preparation["findings"].append(finding.model_dump())
    ).model_copy(update=resolved_fields)
    external_models = spec.list_external_models()
    findings = list_estimator_findings(
        external_models, spec.metric, context.class_count, prepared.unsealed.weights is not None
    )
    preparation["findings"] += [finding.model_dump() for finding in findings]
    run = RunRecord(
        id=context.run_id,
        owner=caller.name,
        uses_share=lineage.share is not None,
        state="queued",
        spec=spec.model_dump(mode="json"),
        dataset_name=lineage.dataset.name,
        context=context.model_dump(),
        preparation=preparation | {"fingerprint": (lineage.share or lineage.dataset).fingerprint},
        ledgers=ledger_ids,
        split_digest=split_digest,
    )
    if external_models:
        with backend.database.begin_read_session() as session:
            list_withheld_columns(session, run)
    plans = [
        (study.name, [] if study.uses_best else context.add_dependencies(study.plan(context, {})))
        for study in spec.studies or ()
    ]
    grouping = build_grouping(backend, spec, lineage.dataset, prepared)
    backend.files.save_rows(run.id, prepared)
    backend.files.save_original_cells(run.id, original_cells)
    if grouping is not None:
        backend.files.save_grouping(run.id, grouping)
    run.stored_bytes = stored_bytes = storage_quota.measure_files(backend, RunRecord, run.id)
    try:
        with backend.database.begin_write_session() as session:
            # Check again, since concurrent requests can all pass the first check.
            check_queue_limit(session, caller.name)
            storage_quota.check_quota(backend, session, caller.name, stored_bytes)
            on_created(session, run.id)
            session.add(run)
            session.flush()
            ledger.record_split(session, run, rule, prepared.check_result)
            for index, (name, fits) in enumerate(plans):
                study = StudyRecord(run_id=run.id, position=index, name=name)
                schedule.await_fits(session, study, fits)
                session.add(study)
            tasks = schedule.advance_run(session, run)
    except Conflict, StorageExceeded, TooManyRuns:
        backend.files.delete_run(run.id)
        raise
    backend.broker.publish(tasks)
    return run.id


def _prepare_run_data(
    backend: Backend, spec: RunSpec, lineage: ledger.Lineage, caller: Caller
) -> tuple[PreparedData, pd.DataFrame, list[str], str]:
    """Return the prepared rows, their original cells, their ledgers' ids and the split's digest."""
    original_cells = pd.DataFrame()
    if lineage.share:
        prepared = shared_runs.prepare_shared_rows(backend, spec, lineage)
        return prepared, original_cells, [lineage.ledger_id], lineage.share.split_digest
    test_lineage, test_data = lineage, None
    if (test_id := spec.split.test_dataset) is not None:
        test_lineage = datasets.get_unshared_lineage(backend, test_id, caller, "split.test_dataset")
        test_data = datasets.load_dataset(backend, test_lineage.dataset, "split.test_dataset")
    data = datasets.load_dataset(backend, lineage.dataset, "dataset")
    prepared = prepare_rows(
        spec, data, test_data, lineage.load_previous_split, lineage.load_check_history
    )
    digest = ledger.save_split(backend.files, lineage.row_ids, test_lineage.row_ids, prepared.parts)
    if spec.column_dtypes is not None:
        original_cells = select_original_cells(data, test_data, prepared)
    return prepared, original_cells, sorted({lineage.ledger_id, test_lineage.ledger_id}), digest


def _describe_preparation(prepared: PreparedData) -> Row:
    feature_schema = prepared.unsealed.feature_schema
    return {
        "split": dict(zip(("train", "validation", "test"), map(len, prepared.parts), strict=True)),
        "target": feature_schema.target,
        "task": feature_schema.task,
        "features": list(feature_schema.columns),
        "classes": feature_schema.classes,
        "positive": None
        if feature_schema.positive is None
        else feature_schema.classes[feature_schema.positive],
        "findings": [finding.model_dump() for finding in prepared.findings],
    }


def _build_study_context(
    spec: RunSpec, prepared: PreparedData, images: ImageContext | None = None
) -> StudyContext:
    rows = prepared.unsealed
    embedded_schema = rows.feature_schema.embed_images(rows.feature_schema.default_image_encoder)
    # With a time split, the first block is used only for training.
    fold_limits = [
        len(find_unique(unit_ids[rows.train])) - (rows.times is not None)
        for unit_ids in (rows.groups, rows.times)
        if unit_ids is not None
    ]
    has_groups = rows.groups is not None and len(find_unique(rows.groups)) < len(rows.groups)
    # Fresh synthetic rows would have no group, time or weight.
    is_plain = rows.groups is None and rows.times is None and rows.weights is None
    problem = SYNTHETIC.get(spec.dataset) if is_plain else None
    return StudyContext(
        run_id=generate_id(),
        seed=spec.seed,
        mode=spec.mode,
        metric=spec.metric,
        train_row_count=rows.train_row_count,
        max_fold_count=min(fold_limits, default=rows.train_row_count),
        validation_row_count=len(rows.validation),
        column_count=embedded_schema.width,
        feature_count=TreeEncoder.count_features(embedded_schema),
        number_count=len(embedded_schema.numeric_columns),
        classes=rows.feature_schema.classes,
        is_imbalanced=rows.is_imbalanced,
        suits_log_target=rows.suits_log_target,
        threshold=spec.threshold,
        is_time_ordered=rows.times is not None,
        single_class_fraction=rows.single_class_fraction,
        is_image_data=embedded_schema.image_shape is not None,
        image_shape=rows.feature_schema.embed_images(PIXELS).image_shape,
        images=images,
        grouped_by=("groups" if prepared.rule.spec.group else "copies") if has_groups else None,
        synthetic=spec.dataset if problem and problem.matches_schema(rows.feature_schema) else None,
    )
