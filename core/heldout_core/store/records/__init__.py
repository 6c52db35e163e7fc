"""The database's tables."""

from heldout_core.store.records.accounts import ShareRecord, TokenRecord
from heldout_core.store.records.base import Json, Record, generate_id
from heldout_core.store.records.data import (
    DatasetRecord,
    LedgerKeyRecord,
    LedgerRecord,
    LookRecord,
    SplitRecord,
)
from heldout_core.store.records.runs import (
    ArtifactRecord,
    EvaluationRecord,
    EventRecord,
    FitRecord,
    RequestKeyRecord,
    RunRecord,
    StudyRecord,
)
from heldout_core.store.records.work import ServiceRecord, TaskRecord, UsageRecord, WorkerRecord

__all__ = [
    "ArtifactRecord",
    "DatasetRecord",
    "EvaluationRecord",
    "EventRecord",
    "FitRecord",
    "Json",
    "LedgerKeyRecord",
    "LedgerRecord",
    "LookRecord",
    "Record",
    "RequestKeyRecord",
    "RunRecord",
    "ServiceRecord",
    "ShareRecord",
    "SplitRecord",
    "StudyRecord",
    "TaskRecord",
    "TokenRecord",
    "UsageRecord",
    "WorkerRecord",
    "generate_id",
]
