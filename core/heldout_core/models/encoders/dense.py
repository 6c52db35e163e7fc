"""The encoder of linear models and networks: a dense matrix of scaled polynomial terms.

Its columns are the imputed numbers, then category indicators, then the supervised scores.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np
from sklearn.preprocessing import PolynomialFeatures

from heldout_core import limits, parallel
from heldout_core.arrays import (
    Arrays,
    Floats,
    Ints,
    Mask,
    Values,
)
from heldout_core.data.feature_schema import MISSING, UNKNOWN, FeatureSchema
from heldout_core.data.text_values import extract_numbers
from heldout_core.models.encoders.scaling import fit_scaling
from heldout_core.models.encoders.supervised import EncoderWithScores, SupervisedEncoder
from heldout_core.models.preprocessing import (
    PreprocessingConfig,
    TrainingRows,
    to_float32,
)

# An indicator that is always 0, for rows without any value, since a model needs one feature.
CONSTANT_INDICATOR = 0, UNKNOWN - 1
BLOCK_CELLS = 32_768
# A number is clipped this many training ranges outside that range. A trend in time is expected to
# continue, and fewer than MARGIN_ROW_COUNT rows underestimate a range, so those margins are wider.
NUMBER_MARGIN, DATE_MARGIN, MARGIN_ROW_COUNT = 1.0, 10.0, 300


@dataclass(frozen=True, eq=False)
class DenseEncoder(EncoderWithScores):
    config: PreprocessingConfig
    supervised: SupervisedEncoder
    numeric_columns: Ints
    fill_values: Floats  # (numeric columns,): the replacement of a missing number
    bounds: Floats  # (2, numeric columns): the lowest and highest number that is not clipped
    indicators: Ints  # (2, indicators): a column index and a category code
    means: Floats  # (terms,)
    factors: Floats  # (terms,)

    prefix: ClassVar[str] = "dense_encoder"
    array_fields: ClassVar[tuple[str, ...]] = (
        "numeric_columns",
        "fill_values",
        "bounds",
        "indicators",
        "means",
        "factors",
    )

    @classmethod
    def fit(cls, config: PreprocessingConfig, rows: TrainingRows) -> tuple[Self, Floats]:
        supervised = SupervisedEncoder()
        scores: Floats = np.empty((len(rows.values), 0))
        if config.degree:
            columns = rows.feature_schema.high_cardinality_columns
            supervised, scores = SupervisedEncoder.fit(rows, columns)
        return cls.fit_terms(
            config, rows.feature_schema, rows.values, supervised, scores, rows.weights
        )

    @classmethod
    def fit_terms(
        cls,
        config: PreprocessingConfig,
        feature_schema: FeatureSchema,
        values: Values,
        supervised: SupervisedEncoder,
        scores: Floats,
        weights: Floats | None = None,
    ) -> tuple[Self, Floats]:
        """Fit the steps that need no labels. `scores` are those of `supervised` for these rows."""
        numbers = extract_numbers(values)
        numeric_columns = np.array(feature_schema.numeric_columns, dtype=np.int64)
        fill_values: Floats = np.zeros(len(numeric_columns))
        bounds = build_infinite_bounds(len(numeric_columns))
        if numbers.dtype != np.uint8 and config.degree:
            fill_values = compute_column_means(numbers, numeric_columns, weights)
            bounds = _compute_bounds(feature_schema, numbers, numeric_columns)
        pairs = [
            (column, int(code))
            for column, feature in enumerate(feature_schema.features)
            if feature.categories is not None and column not in supervised.categories
            for code in _find_commonest_codes(numbers[:, column])
        ]
        if not pairs and not len(numeric_columns) and not supervised.width:
            pairs = [CONSTANT_INDICATOR]
        indicators = np.array(pairs, dtype=np.int64).reshape(-1, 2).T.copy()
        term_count = config.count_terms(len(numeric_columns) + len(pairs) + supervised.width)
        means, factors = np.zeros(term_count), np.ones(term_count)
        encoder = cls(
            config, supervised, numeric_columns, fill_values, bounds, indicators, means, factors
        )
        features = encoder._compute_unscaled_terms(numbers, scores, clip=False)
        if config.scaling != "none":
            _map_column_blocks(
                features,
                lambda columns: fit_scaling(config, features, columns, means, factors, weights),
            )
        return encoder, features

    def transform(self, values: Values) -> Floats:
        return self.compute_terms(values, self.supervised.transform(values))

    def compute_terms(self, values: Values, scores: Floats) -> Floats:
        """As `transform`, with the supervised scores given."""
        features = self._compute_unscaled_terms(extract_numbers(values), scores)
        if self.config.scaling != "none":

            def scale_columns(columns: slice) -> None:
                features[:, columns] -= self.means[columns].astype(features.dtype)
                features[:, columns] *= self.factors[columns].astype(features.dtype)

            _map_column_blocks(features, scale_columns)
        elif not self.factors.all():
            features = features * self.factors.astype(features.dtype)
        return features

    @property
    def width(self) -> int:
        return len(self.means)

    def center_on(self, values: Values, scores: Floats) -> Self:
        features = self._compute_unscaled_terms(extract_numbers(values), scores)
        return replace(self, means=features.mean(axis=0, dtype=np.float64))

    def select_terms(self, is_selected: Mask) -> Self:
        """The other terms become zero, which no model can use."""
        return replace(self, factors=self.factors * is_selected)

    def get_term_names(self, feature_schema: FeatureSchema) -> list[str]:
        features = feature_schema.features
        column_names = [feature_schema.get_feature_name(feature) for feature in features]
        names = [column_names[column] for column in self.numeric_columns]
        for column, code in self.indicators.T:
            category = (features[column].categories or [])[code] if code >= 0 else "(missing)"
            names.append(f"{column_names[column]} = {category}")
        names += self.supervised.get_score_names(feature_schema)
        if self.config.degree == 1:
            return names
        expansion = PolynomialFeatures(self.config.degree, include_bias=False)
        return list(expansion.fit(np.zeros((1, len(names)))).get_feature_names_out(names))

    @classmethod
    def load(cls, config: PreprocessingConfig, arrays: Arrays) -> Self:
        return cls(config, **cls.load_fields(arrays))

    @classmethod
    def is_saved_in(cls, arrays: Arrays) -> bool:
        return f"{cls.prefix}.means" in arrays

    def _compute_unscaled_terms(self, numbers: Values, scores: Floats, clip: bool = True) -> Floats:
        """Column-major, since the linear solvers read one feature at a time. Pixels are 0 to 1."""
        config = self.config
        if config.degree == 0:
            return np.empty((len(numbers), 0))
        if numbers.dtype == np.uint8:
            if config.compact and config.scaling == "none":
                return numbers
            if config.compact:
                return to_float32(numbers)
            return _compute_products(np.divide(np.asfortranarray(numbers), 255.0), config.degree)
        numeric_count = len(self.numeric_columns)
        score_start = numeric_count + self.indicators.shape[1]
        columns = np.empty((len(numbers), score_start + scores.shape[1]), order="F")
        columns[:, score_start:] = scores

        def fill_rows(rows: slice) -> None:
            block = numeric_block = numbers[rows]
            if numeric_count < block.shape[1]:
                numeric_block = block.take(self.numeric_columns, axis=1)
            if clip:
                numeric_block = numeric_block.clip(*self.bounds)
            if (is_missing := np.isnan(numeric_block)).any():
                numeric_block = np.where(is_missing, self.fill_values, numeric_block)
            columns[rows, :numeric_count] = numeric_block
            if self.indicators.size:
                codes = np.ascontiguousarray(block.T)[self.indicators[0]]
                columns[rows, numeric_count:score_start] = (codes == self.indicators[1, :, None]).T

        # Transposing is several times as fast in blocks that stay in the cache.
        row_blocks = parallel.split_into_blocks(
            len(numbers), max(BLOCK_CELLS // numbers.shape[1], 64)
        )
        parallel.parallel_map(fill_rows, row_blocks, columns.size)
        return _compute_products(columns, config.degree)


def build_infinite_bounds(column_count: int) -> Floats:
    return np.repeat([[-np.inf], [np.inf]], column_count, axis=1)


def compute_column_means(numbers: Values, columns: Ints, weights: Floats | None = None) -> Floats:
    """Missing cells are ignored. A column without any value gets 0."""
    if weights is None:
        weights = np.ones(len(numbers))
    means = (weights @ numbers)[columns] / weights.sum()
    is_incomplete = np.isnan(means)
    incomplete_columns = numbers[:, columns[is_incomplete]]
    value_weights = weights @ ~np.isnan(incomplete_columns)
    sums = np.nansum(incomplete_columns * weights[:, None], axis=0)
    means[is_incomplete] = sums / np.where(value_weights > 0, value_weights, 1)
    return np.asarray(means)


def _compute_bounds(feature_schema: FeatureSchema, numbers: Values, columns: Ints) -> Floats:
    lowest = np.nan_to_num(np.fmin.reduce(numbers)[columns])
    highest = np.nan_to_num(np.fmax.reduce(numbers)[columns])
    is_date = [feature_schema.features[column].type == "date" for column in columns]
    margins = np.where(is_date, DATE_MARGIN, NUMBER_MARGIN) * (highest - lowest)
    margins *= max(MARGIN_ROW_COUNT / len(numbers), 1)
    return np.stack([lowest - margins, highest + margins])


def _find_commonest_codes(codes: Values) -> Ints:
    """A missing cell counts as a category."""
    counts = np.bincount(codes[codes >= MISSING].astype(np.intp) - MISSING)
    ranking = np.argsort(-counts, kind="stable")[: limits.CATEGORIES]
    return np.sort(ranking[counts[ranking] > 0]) + MISSING


def _compute_products(columns: Floats, degree: int) -> Floats:
    if degree == 1:
        return columns
    if len(columns) == 0:
        return np.empty((0, PreprocessingConfig(degree).count_terms(columns.shape[1])))
    expansion = PolynomialFeatures(degree, include_bias=False, order="F")
    return np.asarray(expansion.fit_transform(columns))


def _map_column_blocks(features: Floats, function: Callable[[slice], None]) -> None:
    """A few columns at a time, so that they stay in the cache from one operation to the next."""
    row_count, term_count = features.shape
    step = 4 * BLOCK_CELLS // max(row_count, 1) if features.flags.f_contiguous else term_count
    blocks = parallel.split_into_blocks(term_count, max(step, 1))
    parallel.parallel_map(function, blocks, features.size)
