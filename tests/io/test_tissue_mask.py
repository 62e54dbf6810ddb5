import anndata
import numpy as np
import pandas as pd
import pytest

from exprmix.io.positions import get_off_tissue_mask


@pytest.mark.parametrize(
    "values",
    [
        [True, False, True],
        [1, 0, 1],
        [1.0, 0.0, np.nan],
        ["TRUE", "FALSE", ""],
        ["1", " 0.0", None],
        [True, False, np.nan],
        pd.array([True, False, None], "boolean"),
        pd.Categorical([1, 0, 1]),
        pd.Categorical(["True", "False", None]),
    ],
)
def test_only_false_values_mark_a_spot_as_off_the_tissue(values):
    assert get_off_tissue_mask(pd.DataFrame({"in_tissue": values})).tolist() == [False, True, False]


@pytest.mark.parametrize(("name", "expected"), [("in_tissue", [False, True, False]), ("other", [False] * 3)])
def test_mask_from_lazy_obs(tmp_path, name, expected):
    obs = pd.DataFrame({name: [1, 0, 1]}, list("abc"))
    anndata.AnnData(np.ones((3, 2)), obs).write_zarr(tmp_path / "spots.zarr")
    assert get_off_tissue_mask(anndata.experimental.read_lazy(tmp_path / "spots.zarr").obs).tolist() == expected
