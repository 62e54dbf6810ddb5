"""Simulated cells, studies and time courses with a known ground truth."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from exprmix._core.messages import InputError
from exprmix._core.validation import Seed, check_integer, create_rng
from exprmix.backends.parameters import simulate_counts

__all__ = ["conditions", "mixtures", "time_courses"]

_CHUNK_VALUES = 2**21
_TYPE_SHARES = np.array([0.1, 0.35, 0.25, 0.15, 0.1, 0.05])
_RESPONDING_SHARE = 0.05  # of the genes
_DONOR_SD, _SAMPLE_SD = 0.2, 0.1  # of the logs of each type's share and each gene's level


def mixtures(
    n_cells: int = 2000,
    n_genes: int = 1000,
    n_states: int = 5,
    *,
    depth: float = 2000,
    concentration: float = 0.2,
    marker_share: float = 0.05,
    marker_fold: float = 8.0,
    inverse_dispersion: float = 10.0,
    n_batches: int = 1,
    batch_effect: float = 0.5,
    rng: Seed = 0,
) -> AnnData:
    """Cells x genes of negative binomial counts, in which every cell mixes the states.

    Parameters
    ----------
    n_cells, n_genes, n_states
        The size of the simulation.
    depth
        The median of the cells' expected totals, which are log-normal.
    concentration
        Of the Dirichlet weights: near 0 the cells are pure, and at 1 every mixture is as likely as any other.
    marker_share, marker_fold
        Each state raises its own share of the genes by this factor. No gene marks two states.
    inverse_dispersion
        The median over genes. Infinity gives Poisson counts.
    n_batches, batch_effect
        The standard deviation of each batch's log factors.
    rng
        A seed or a NumPy generator.

    Returns
    -------
    AnnData
        With `obsm["true_weights"]`, `varm["true_profiles"]`, `var["true_inverse_dispersion"]`,
        `var["marker_of"]` (a state, or -1), `obs["true_state"]` (the dominant one) and `obs["batch"]`.
    """
    sizes = {"n_cells": n_cells, "n_genes": n_genes, "n_states": n_states, "n_batches": n_batches}
    n_cells, n_genes, n_states, n_batches = (check_integer(value, name, 1) for name, value in sizes.items())
    if not min(depth, concentration, marker_share, marker_fold, inverse_dispersion) > 0 <= batch_effect:
        raise InputError("depth, concentration, marker_share, marker_fold and inverse_dispersion must be above 0.")
    random = create_rng(rng)
    marker_of = random.permutation(n_genes) // max(1, int(n_genes * min(marker_share, 1 / n_states)))
    marker_of[marker_of >= n_states] = -1
    profiles = random.lognormal(0, 1.2, n_genes) * np.where(marker_of == np.arange(n_states)[:, None], marker_fold, 1)
    profiles /= profiles.sum(1, keepdims=True)
    weights = random.dirichlet(np.full(n_states, concentration), n_cells)
    inverse = inverse_dispersion * random.lognormal(0, 0.5, n_genes)
    batch = random.integers(n_batches, size=n_cells)
    logs = random.normal(0, batch_effect, (n_batches, n_genes))
    factors = np.exp(logs - logs.mean(0))
    loadings = weights * random.lognormal(np.log(depth), 0.3, (n_cells, 1)) / (factors @ profiles.T)[batch]

    step = max(1, _CHUNK_VALUES // n_genes)
    chunks = (slice(start, start + step) for start in range(0, n_cells, step))
    counts = [simulate_counts(loadings[cells] @ profiles * factors[batch[cells]], inverse, random) for cells in chunks]
    labels = {"true_state": weights.argmax(1), "batch": batch}
    return AnnData(
        sparse.vstack(counts, "csr"),
        obs=pd.DataFrame(
            {name: pd.Categorical(codes).rename_categories(str) for name, codes in labels.items()},
            index=[f"cell{number + 1}" for number in range(n_cells)],
        ),
        var=pd.DataFrame(
            {"marker_of": marker_of, "true_inverse_dispersion": inverse},
            index=[f"gene{number + 1}" for number in range(n_genes)],
        ),
        obsm={"true_weights": weights},
        varm={"true_profiles": profiles.T},
    )


def conditions(
    n_donors: int = 6,
    n_cells: int = 500,
    n_genes: int = 600,
    *,
    paired: bool = True,
    abundance_fold: float = 2.0,
    response_fold: float = 3.0,
    rng: Seed = 0,
) -> AnnData:
    """Six types of cells in control and treated samples. Donors and samples each vary in their types and genes.

    Parameters
    ----------
    n_donors, n_cells, n_genes
        The samples in each condition, the cells in each sample, and the genes.
    paired
        Whether a donor gives a sample to both conditions, or to one.
    abundance_fold
        The treatment multiplies the number of cells of type "0", a tenth of the controls', by this.
    response_fold
        It multiplies one gene in twenty by this, in every type.
    rng
        A seed or a NumPy generator.

    Returns
    -------
    An AnnData with `sample`, `donor`, `condition` and `true_type` in `obs`, and `var["responds"]`.
    """
    sizes = {"n_donors": n_donors, "n_cells": n_cells, "n_genes": n_genes}
    n_donors, n_cells, n_genes = (check_integer(value, name, 1) for name, value in sizes.items())
    if not min(abundance_fold, response_fold) > 0:
        raise InputError("abundance_fold and response_fold must be above 0.")
    random, n_types = create_rng(rng), len(_TYPE_SHARES)
    genes = mixtures(1, n_genes, n_types, rng=random)
    responds = (random.random(n_genes) < _RESPONDING_SHARE) & (response_fold != 1)
    donor_factors = random.lognormal(0, _DONOR_SD, (2 * n_donors, n_types + n_genes))
    counts, cells = [], []
    for sample in range(2 * n_donors):
        treated, donor = sample >= n_donors, sample % n_donors if paired else sample
        factors = donor_factors[donor] * random.lognormal(0, _SAMPLE_SD, n_types + n_genes)
        shares = _TYPE_SHARES * factors[:n_types] * np.where(np.arange(n_types) == 0, abundance_fold, 1) ** treated
        profiles = genes.varm["true_profiles"].T * factors[n_types:] * response_fold ** (responds & treated)
        types = random.choice(n_types, n_cells, p=shares / shares.sum())
        means = random.lognormal(np.log(n_genes), 0.3, (n_cells, 1)) * profiles[types]
        counts.append(simulate_counts(means, genes.var["true_inverse_dispersion"].to_numpy(), random))
        identifiers = {"sample": f"sample{sample + 1}", "donor": f"donor{donor + 1}"}
        cells.append(pd.DataFrame(identifiers | {"condition": "treated" if treated else "control", "true_type": types}))
    obs = pd.concat(cells, ignore_index=True).astype(str).rename(lambda number: f"cell{number + 1}")
    return AnnData(sparse.vstack(counts, "csr"), obs, pd.DataFrame({"responds": responds}, genes.var_names))


def time_courses(
    sizes: Sequence[int] = (200, 150, 120, 80, 50, 30),
    times: Sequence[float] = tuple(range(0, 32, 2)),
    *,
    replicates: int = 1,
    noise: float = 0.2,
    missing: float = 0.0,
    rng: int | np.random.Generator | None = 0,
) -> AnnData:
    """Samples x genes: one cycle of a wave per gene, with the clusters' peaks evenly spread over the cycle.

    Each gene has its own level and amplitude.

    Parameters
    ----------
    sizes
        The number of genes in each cluster.
    times
        In hours.
    replicates
        Samples at each time.
    noise
        Its standard deviation, relative to a gene's amplitude.
    missing
        The share of values that are NaN.
    rng
        A seed or a NumPy generator.

    Returns
    -------
    AnnData
        var["true_pattern"] has the clusters, counted from 1 by time of peak.

    Examples
    --------
    >>> import exprmix as em
    >>> list(em.simulate.time_courses((3, 2), (0, 6), replicates=2).obs_names)
    ['0h_rep1', '0h_rep2', '6h_rep1', '6h_rep2']
    """
    hours = np.asarray(times, float)
    if len(set(hours)) < 2 or min(sizes, default=0) < 1 or replicates < 1 or noise < 0 or not 0 <= missing < 1:
        raise InputError("Give two times or more, sizes and replicates from 1, noise from 0, and missing in [0, 1).")
    random = np.random.default_rng(rng)
    cluster_codes = random.permutation(np.repeat(np.arange(len(sizes)), sizes))
    cycle = np.ptp(hours) * len(hours) / (len(hours) - 1)
    phases = (np.repeat(hours, replicates)[:, None] - hours.min()) / cycle
    waves = np.cos(2 * np.pi * (phases - (cluster_codes + 0.5) / len(sizes)))
    amplitudes, levels = random.uniform(0.5, 2, len(cluster_codes)), random.uniform(4, 10, len(cluster_codes))
    values = levels + amplitudes * (waves + random.normal(0, noise, waves.shape))
    values[random.random(values.shape) < missing] = np.nan
    tags = [f"_rep{number + 1}" for number in range(replicates)] if replicates > 1 else [""]
    clusters = pd.Categorical.from_codes(cluster_codes, [str(number + 1) for number in range(len(sizes))])
    return AnnData(
        values,
        obs=pd.DataFrame(index=[f"{hour:g}h{tag}" for hour in hours for tag in tags]),
        var=pd.DataFrame(
            {"true_pattern": clusters}, index=[f"gene{number + 1}" for number in range(len(cluster_codes))]
        ),
    )
