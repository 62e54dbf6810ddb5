"""Model files: an h5ad without cells, with the `var`, `varm` and `uns` of a fit. Any fitted h5ad reads as one."""

from pathlib import Path

import h5py
from anndata import AnnData
from anndata.io import read_elem

from exprmix._core.messages import InputError, allow_duplicate_names
from exprmix.io import write_h5ad
from exprmix.io.errors import prefix_errors
from exprmix.io.sources import Location
from exprmix.storage.states import StoredStates, require_supported_format


def read_model(path: Location, key: str) -> AnnData:
    """Return the model in the file `path`, or that of the fit under `key` in a result file. No counts are read."""
    with prefix_errors(path), allow_duplicate_names():
        (local_path := Path(path).expanduser()).stat()  # reports a missing file as missing
        if not h5py.is_hdf5(local_path):
            raise InputError("it is not a saved model. Give the model.h5ad that `exprmix states` wrote.")
        key = "states" if _is_model_file(path) else key
        with h5py.File(local_path, "r") as file:
            if f"uns/{key}/format" not in file:
                raise InputError(
                    f"it holds no fitted states under uns[{key!r}]. Give a model.h5ad from `exprmix states` or from "
                    "tl.save_model."
                )
            require_supported_format(read_elem(file[f"uns/{key}/format"]))
            entries = {name: read_elem(item) for name, item in file[f"uns/{key}"].items() if name != "markers"}
            matrices = {
                table: {name: read_elem(item) for name, item in file.get(table, {}).items() if name.startswith(key)}
                for table in ("obsm", "varm")
            }
            result = AnnData(obs=read_elem(file["obs"]), var=read_elem(file["var"]), uns={key: entries}, **matrices)
        return StoredStates(result, key).to_model()


def write_model(model: AnnData, path: Location) -> None:
    if (target := Path(path).expanduser()).exists() and not _is_model_file(path):
        raise InputError(f"{path} is not a saved model, and would be overwritten. Choose another name.")
    write_h5ad(model, target)


def is_fitted_file(path: Location) -> bool:
    with prefix_errors(path):
        return _has_element(path, "uns/states/format")


def _is_model_file(path: Location) -> bool:
    return _has_element(path, "uns/states/version") and not _has_element(path, "X")


def _has_element(path: Location, name: str) -> bool:
    if not h5py.is_hdf5(local_path := Path(path).expanduser()):
        return False
    with h5py.File(local_path, "r") as file:
        return name in file
