"""A text column as the outputs of a ridge regression on the TF-IDF of its n-grams.

There is one regression for each fold. A training row gets the outputs of the regression that did
not train on it, and a new row gets the mean over all folds.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy.sparse import csr_array
from sklearn.linear_model import Ridge

from heldout_core.arrays import Floats, Ints, normalize_weights, select_weights
from heldout_core.models.encoders.ngrams import HASH_SIZE, MAX_NGRAM_CHARACTERS, count_ngrams

RIDGE_ALPHA, RIDGE_TOLERANCE = 1.0, 1e-3
MIN_DOCUMENT_COUNT = 2
MAX_WEIGHTS = 1_000_000
# The regressions train on a sample of rows with this many characters, to bound time and memory.
MAX_TRAINING_CHARACTERS = 5_000_000
ROWS_PER_CHUNK = 4096


@dataclass(frozen=True, eq=False)
class TextEncoder:
    vocabulary: Ints  # (terms,): columns of `count_ngrams`, ascending
    idf: Floats  # (terms,)
    weights: Floats  # (terms, target columns)
    intercepts: Floats  # (target columns,), relative to the mean target

    def transform(self, texts: Sequence[str]) -> Floats:
        outputs = np.empty((len(texts), len(self.intercepts)))
        for start in range(0, len(texts), ROWS_PER_CHUNK):
            chunk = slice(start, start + ROWS_PER_CHUNK)
            tfidf = compute_tfidf(count_ngrams(texts[chunk]), self.vocabulary, self.idf)
            outputs[chunk] = tfidf @ self.weights + self.intercepts
        return outputs


def fit_text_encoder(
    texts: Sequence[str], targets: Floats, folds: Ints, row_weights: Floats | None = None
) -> tuple[TextEncoder, Floats]:
    """Return the encoder and the cross-fitted outputs (rows, target columns), both read-only."""
    weight_bytes = None if row_weights is None else row_weights.tobytes()
    return _fit_cached(
        tuple(texts), targets.astype(float).tobytes(), tuple(folds.tolist()), weight_bytes
    )


def compute_tfidf(counts: csr_array, vocabulary: Ints, idf: Floats) -> csr_array:
    """Return (1 + log count) * idf, with unit length for words and again for character n-grams."""
    tfidf = counts[:, vocabulary]
    tfidf.data = (1 + np.log(tfidf.data)) * idf[tfidf.indices]
    row_indices = np.repeat(np.arange(tfidf.shape[0]), np.diff(tfidf.indptr))
    blocks = 2 * row_indices + (tfidf.indices >= vocabulary.searchsorted(HASH_SIZE))
    tfidf.data /= np.sqrt(np.bincount(blocks, np.square(tfidf.data)))[blocks]
    return tfidf


# Most fits of a run train on the same rows, so they share this result.
@lru_cache(maxsize=8)
def _fit_cached(
    texts: tuple[str, ...],
    target_bytes: bytes,
    row_folds: tuple[int, ...],
    weight_bytes: bytes | None,
) -> tuple[TextEncoder, Floats]:
    targets = np.frombuffer(target_bytes).reshape(len(texts), -1)
    folds = np.array(row_folds)
    row_weights = None if weight_bytes is None else np.frombuffer(weight_bytes)
    sample = _sample_rows(texts)
    counts = count_ngrams([texts[row] for row in sample])
    vocabulary, idf = _select_vocabulary(counts, MAX_WEIGHTS // targets.shape[1])
    tfidf = compute_tfidf(counts, vocabulary, idf)
    outputs, fold_encoders = np.zeros(targets.shape), []
    for fold in np.unique(folds):
        is_training = folds[sample] != fold
        fold_weights = normalize_weights(select_weights(row_weights, sample[is_training]))
        parameters = _fit_ridge(tfidf[is_training], targets[sample[is_training]], fold_weights)
        fold_encoders.append(TextEncoder(vocabulary, idf, *parameters))
        rows = np.flatnonzero(folds == fold)
        outputs[rows] = fold_encoders[-1].transform([texts[row] for row in rows])
    weights = np.mean([encoder.weights for encoder in fold_encoders], axis=0)
    intercepts = np.mean([encoder.intercepts for encoder in fold_encoders], axis=0)
    outputs.flags.writeable = False
    return TextEncoder(vocabulary, idf, weights, intercepts), outputs


def _sample_rows(texts: Sequence[str]) -> Ints:
    order = np.random.default_rng(0).permutation(len(texts))
    lengths = np.minimum([len(text) for text in texts], MAX_NGRAM_CHARACTERS)
    return np.sort(order[lengths[order].cumsum() <= MAX_TRAINING_CHARACTERS])


def _select_vocabulary(counts: csr_array, max_size: int) -> tuple[Ints, Floats]:
    """Return the columns that occur in the most texts, and their smoothed IDF."""
    document_counts = np.bincount(counts.indices)
    candidates = np.flatnonzero(document_counts >= MIN_DOCUMENT_COUNT)
    ranking = np.argsort(-document_counts[candidates], kind="stable")
    vocabulary = np.sort(candidates[ranking[:max_size]])
    idf = 1 + np.log((1 + counts.shape[0]) / (1 + document_counts[vocabulary]))
    return vocabulary.astype(np.int32), idf.astype(np.float32)


def _fit_ridge(
    tfidf: csr_array, targets: Floats, row_weights: Floats | None
) -> tuple[Floats, Floats]:
    """Return weights (terms, target columns) and intercepts for the centred targets."""
    shape = tfidf.shape[1], targets.shape[1]
    if not tfidf.nnz:
        return np.zeros(shape, dtype=np.float32), np.zeros(shape[1])
    ridge = Ridge(RIDGE_ALPHA, solver="lsqr", tol=RIDGE_TOLERANCE)
    ridge.fit(tfidf, targets - np.average(targets, axis=0, weights=row_weights), row_weights)
    weights = np.ascontiguousarray(np.atleast_2d(ridge.coef_).T, dtype=np.float32)
    return weights, np.atleast_1d(ridge.intercept_).astype(float)
