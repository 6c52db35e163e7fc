"""Scoring a tested model on later labelled rows, without the rows of its own run."""

import numpy as np
import pandas as pd

from heldout_core.arrays import Mask, Values
from heldout_core.data.hashing import Hashes, hash_rows, is_in
from heldout_core.fitting.fit import split_model_id
from heldout_core.services.models import load_tested_export
from heldout_core.serving.labelled_rows import InputParser, parse_labelled_rows
from heldout_core.serving.scoring import Scores, score_rows
from heldout_core.store.backend import Backend
from heldout_core.store.queries import find_run

CELLS_PER_CHUNK = 4_000_000
# Matches count as the run's rows if they exceed chance by this many standard errors.
MIN_STANDARD_ERRORS = 4


def score_model(backend: Backend, model_id: str, parse_inputs: InputParser) -> Scores:
    export = load_tested_export(backend, model_id)
    rows = parse_labelled_rows(export, parse_inputs)
    run_hashes = _hash_run_rows(backend, split_model_id(model_id)[0])
    is_known = find_known_rows(_hash_values(rows.inputs.values), run_hashes)
    rows = rows.exclude_rows(is_known, "that the model was trained, validated or tested on")
    return score_rows(export, rows)


def _hash_run_rows(backend: Backend, run_id: str) -> Hashes:
    """Hash the features of the run's rows. Labels are omitted, so a match never confirms one."""
    with backend.database.begin_read_session() as session:
        uses_share = find_run(session, run_id).uses_share
    hashes = _hash_values(backend.files.load_unsealed_rows(run_id).values)
    # A match would tell the user of a share that a row is among its sealed rows.
    if uses_share:
        return hashes
    return np.append(hashes, _hash_values(backend.files.load_sealed_rows(run_id).values))


def _hash_values(values: Values) -> Hashes:
    chunks = np.array_split(values, min(values.size // CELLS_PER_CHUNK + 1, len(values)))
    frames = (
        pd.DataFrame(chunk if chunk.dtype == object else chunk.astype(float)).infer_objects()
        for chunk in chunks
    )
    return np.concatenate([hash_rows(frame, loose=True) for frame in frames])


def find_known_rows(hashes: Hashes, run_hashes: Hashes) -> Mask:
    """Return the rows that equal a row of the run, or none if chance explains their count.

    With few possible rows, later rows equal earlier ones as often as those equal each other.
    """
    is_match = is_in(hashes, run_hashes)
    chance_rate = pd.Index(run_hashes).duplicated(keep=False).mean()
    # Duplicates come in pairs, which doubles the variance of the run's own rate.
    variance = chance_rate * (1 - chance_rate) * (1 / len(hashes) + 2 / len(run_hashes))
    exceeds_chance = is_match.mean() > chance_rate + MIN_STANDARD_ERRORS * np.sqrt(variance)
    return is_match if exceeds_chance else np.zeros_like(is_match)
