"""Hashed counts of a text's words, word pairs and character n-grams.

Hashing needs no fitted vocabulary, so a text is tokenized once for all the fits in a process.
Stored models depend on the tokens and on the hash, so neither may change.
"""

import unicodedata
from collections.abc import Sequence

import numpy as np
from scipy.sparse import csr_array, hstack
from sklearn.feature_extraction import FeatureHasher
from sklearn.feature_extraction.text import CountVectorizer

from heldout_core.arrays import Ints
from heldout_core.data.text_values import WORD_PATTERN

# Words take the columns below this, and character n-grams as many columns above.
HASH_SIZE = 2**20
MAX_WORD_CHARACTERS, MAX_NGRAM_CHARACTERS = 10_000, 1_000
MAX_CACHED_TERMS = 25_000_000

_term_cache: dict[str, Ints] = {}
_cached_term_count = 0


def count_ngrams(texts: Sequence[str]) -> csr_array:
    """Return the counts (texts, 2 * HASH_SIZE), in single precision."""
    terms_by_text = {text: terms for text in texts if (terms := _term_cache.get(text)) is not None}
    if new_texts := list(set(texts) - terms_by_text.keys()):
        new_terms = dict(zip(new_texts, _hash_terms(new_texts), strict=True))
        _cache_terms(new_terms)
        terms_by_text |= new_terms
    rows = [terms_by_text[text] for text in texts]
    columns, counts = np.concatenate([np.empty((2, 0), dtype=np.int32), *rows], axis=1)
    row_starts = np.cumsum([0, *(row.shape[1] for row in rows)], dtype=np.int32)
    return csr_array((counts.astype(np.float32), columns, row_starts), (len(texts), 2 * HASH_SIZE))


def _hash_terms(texts: list[str]) -> list[Ints]:
    """Return (2, terms) for each text: its columns in ascending order, and their counts."""
    normalized = [
        unicodedata.normalize("NFKC", text[:MAX_WORD_CHARACTERS]).casefold() for text in texts
    ]
    split_words = CountVectorizer(token_pattern=WORD_PATTERN, ngram_range=(1, 2)).build_analyzer()
    # Single characters are words in scripts without spaces.
    split_characters = CountVectorizer(analyzer="char_wb", ngram_range=(1, 4)).build_analyzer()
    hasher = FeatureHasher(HASH_SIZE, input_type="string", dtype=np.int32, alternate_sign=False)
    words = hasher.transform(split_words(text) for text in normalized)
    ngrams = hasher.transform(split_characters(text[:MAX_NGRAM_CHARACTERS]) for text in normalized)
    counts = hstack([words, ngrams], format="csr")
    terms = np.stack([counts.indices, counts.data], dtype=np.int32)
    return list(np.split(terms, counts.indptr[1:-1], axis=1))


def _cache_terms(terms_by_text: dict[str, Ints]) -> None:
    """A full cache is emptied, which bounds its memory."""
    global _cached_term_count
    term_count = sum(terms.shape[1] + len(text) for text, terms in terms_by_text.items())
    if _cached_term_count + term_count > MAX_CACHED_TERMS:
        _term_cache.clear()
        _cached_term_count = 0
    _term_cache.update(terms_by_text)
    _cached_term_count += term_count
