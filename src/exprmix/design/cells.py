"""Reads the `Design` of a comparison from the `obs` of single cells, and checks that it can be tested."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from exprmix._core.messages import InputError, format_names
from exprmix._core.validation import (
    choose_reference,
    encode_complete_groups,
    encode_groups,
    get_column,
    require_distinct_levels,
)
from exprmix.design.samples import Design, build_indicators, compute_rank, split_nuisances

_MAX_GROUPS = 200


class SampleAssignment(NamedTuple):
    """The sample of each cell, and the design of those samples."""

    sample_indices: np.ndarray  # per cell
    sample_names: list[str]
    design: Design

    @classmethod
    def from_obs(
        cls,
        obs: Any,
        condition_key: str,
        sample_key: str,
        block_key: str | None,
        covariates: Sequence[str],
        reference: object,
    ) -> SampleAssignment:
        """Read the named columns of `obs`. Raise `InputError` if the conditions cannot be tested."""
        sample_indices, names = encode_complete_groups(obs, sample_key, "sample")
        require_distinct_levels(names, f"obs[{sample_key!r}]")
        first_cells = np.unique(sample_indices, return_index=True)[1]

        def reduce_to_samples(values: np.ndarray, key: str) -> np.ndarray:
            if len(mixed := np.unique(sample_indices[values != values[first_cells][sample_indices]])):
                raise InputError(
                    f"obs[{key!r}] varies within the samples {format_names(np.array(names)[mixed], 3)}. A sample is "
                    "one donor in one condition: name a column that tells those apart, or make one by joining two."
                )
            return values[first_cells]

        def read_factor(key: str, noun: str) -> pd.Categorical:
            codes, levels = encode_complete_groups(obs, key, noun)
            require_distinct_levels(levels, f"obs[{key!r}]")
            return pd.Categorical.from_codes(reduce_to_samples(codes, key), pd.Index(levels, dtype=object))

        def read_covariate(key: str) -> np.ndarray:
            if (values := get_column(obs, key, "obs")).dtype.kind not in "iuf":
                return read_factor(key, "value").codes
            if not np.isfinite(numbers := values.to_numpy(float, na_value=np.nan)).all():
                raise InputError(f"The covariate {key!r} is missing or infinite for some cells. Fill it in.")
            numbers = reduce_to_samples(numbers, key)
            return (numbers - numbers.mean()) / (numbers.std() or 1)

        conditions = read_factor(condition_key, "condition")
        levels = _order_conditions(obs, condition_key, [*conditions.categories], reference)
        nuisances = {key: read_covariate(key) for key in covariates if key != block_key}
        design = Design(np.zeros(len(names)), [*conditions], covariates=(*nuisances.values(),), condition_levels=levels)
        if block_key:
            blocks = read_factor(block_key, "block")
            design = design._replace(blocks=[*blocks], blocks_are_certain=True, block_levels=(*blocks.categories,))
            nuisances = {block_key: blocks.codes} | nuisances
        _require_testable(design, condition_key, nuisances)
        return cls(sample_indices, names, design)

    def encode_cell_types(self, obs: Any, key: str) -> tuple[np.ndarray, list[str]]:
        """Return the codes and names of `obs[key]`, as the groups within which conditions are compared."""
        codes, names = encode_groups(obs, key)
        if not 0 < len(names) <= _MAX_GROUPS:
            raise InputError(f"obs[{key!r}] has {len(names):,} values. Group by 1 to {_MAX_GROUPS} cell types.")
        if len(names) > 1 and pd.Series(codes).groupby(self.sample_indices).nunique().max() == 1:
            raise InputError(f"obs[{key!r}] describes whole samples. Group by a column of cell types, or by none.")
        return codes, names


def _order_conditions(obs: Any, key: str, levels: list[str], reference: object) -> tuple[str, ...]:
    """Return the `levels` of `obs[key]`, with the reference first."""
    if len(levels) < 2:
        raise InputError(f"obs[{key!r}] has only the condition {levels[0]!r}. Name a column with two or more.")
    is_ordered = bool(getattr(get_column(obs, key, "obs").dtype, "ordered", False))
    first = choose_reference(levels, f"obs[{key!r}]", reference, is_ordered=is_ordered)
    return (first, *(level for level in levels if level != first))


def _require_testable(design: Design, condition_key: str, nuisances: dict[str, np.ndarray]) -> None:
    """Raise `InputError` if the conditions lack replicates, or are confounded with `nuisances` (by column name)."""
    codes = design.encode_conditions()
    if unreplicated := [design.condition_levels[code] for code in np.flatnonzero(np.bincount(codes) < 2)]:
        raise InputError(
            f"There are no replicates: {format_names(unreplicated)} has only one sample. Cells of one sample cannot "
            "show how much samples vary, so each condition needs at least two. Name the column of samples, or leave "
            "it out."
        )
    contrasts = build_indicators(codes)[:, 1:]
    candidates = {repr(name): [values] for name, values in nuisances.items()}
    for name, columns in (candidates | {" with ".join(candidates): [*nuisances.values()]}).items():
        blocks, terms = split_nuisances(columns, len(codes))
        if compute_rank(np.hstack([terms, contrasts]), blocks) < compute_rank(terms, blocks) + contrasts.shape[1]:
            raise InputError(
                f"{condition_key!r} is confounded with {name}, so their effects cannot be told apart. A block must "
                "hold several conditions, as a donor does before and after a treatment. If each holds one, leave it "
                "out."
            )
    if not design.build_contrast_matrix(np.ones(len(codes), bool))[1]:
        raise InputError(
            f"The {len(codes)} samples are all used up by the conditions, blocks and covariates, which leaves no "
            "replicates. Leave out a covariate."
        )
