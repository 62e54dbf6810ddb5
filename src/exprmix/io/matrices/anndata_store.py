"""Readers of AnnData's own encoding (h5ad, zarr, h5mu), which load the matrices or leave them on disk."""

import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import anndata
import h5py
import numpy as np
import pandas as pd
import zarr
from anndata import AnnData
from anndata.io import read_elem, sparse_dataset

from exprmix._core.memory import require_memory
from exprmix._core.messages import InputError, format_names, log_note, log_warning
from exprmix._core.validation import check_pointers, check_sparse_structure
from exprmix.io.errors import build_corruption_error, check_name_count, report_as_corruption
from exprmix.io.matrices.assembly import select_assay
from exprmix.io.options import ReadOptions

MAX_EAGER_VALUES = 50_000_000  # with lazy="auto"
_MAX_ENTRY_BYTES = 40_000_000  # of an entry of `_MAPPING_SLOTS` that a lazy read loads
_MAPPING_SLOTS = ("obsm", "varm", "obsp", "varp", "uns")
_BORDER_FRACTION = 0.02  # of a chunk's length: a single adjacent gene is often all zeros
_MIN_PROBABILITY = 1e-3  # that any chunk of the array is all zeros by chance


def is_zarr(path: Path) -> bool:
    return (path / "zarr.json").exists() or (path / ".zgroup").exists()


@report_as_corruption()
def read_zarr(path: Path, options: ReadOptions) -> AnnData:
    store = zarr.open_group(path, mode="r")
    for name, member in store.members(max_depth=None):
        codecs = (*member.filters, *member.compressors) if isinstance(member, zarr.Array) else ()
        if any(getattr(codec, "codec_id", None) == "pickle" for codec in codecs):
            raise InputError(f"{name} is a pickle, which is never loaded because it can run code. Export an h5ad.")
    return read_store(store, lambda: anndata.read_zarr(store), options)


def read_h5mu(file: h5py.File, options: ReadOptions) -> AnnData:
    """Return one modality of a MuData `file`, with the cell annotation that the modalities share."""
    options.check_applicable("an h5mu", "sample")
    group = file["mod"][modality := select_assay(list(file["mod"]), options.sample, "modality")]
    # Early versions do not mark the group as an AnnData, so it is read by slot.
    slots = [slot for slot in ("X", "obs", "var", "layers", "raw", *_MAPPING_SLOTS) if slot in group]
    options = replace(options, sample=None)
    adata = read_store(group, lambda: AnnData(**{slot: read_elem(group[slot]) for slot in slots}), options)
    # The shared table has the cells of every modality, and may repeat their columns as MODALITY:COLUMN.
    shared = pd.DataFrame(read_elem(file["obs"]) if "obs" in file else None)
    shared = shared.drop(columns=[*adata.obs, *(f"{modality}:{name}" for name in adata.obs)], errors="ignore")
    if not shared.empty and not shared.index.equals(adata.obs_names):
        if not shared.index.is_unique or not np.all(adata.obs_names.isin(shared.index)):
            log_warning("Left out the annotation that the modalities share, since its cells cannot be matched by name.")
            return adata
        shared = shared.loc[adata.obs_names]
    for name in () if shared.empty else shared:
        adata.obs[name] = shared[name].array
    return adata


def read_store(store: Any, load: Callable[[], AnnData], options: ReadOptions) -> AnnData:
    """Validate the HDF5 or zarr group `store`. Return it with its matrices on disk, or else the result of `load`."""
    options.check_applicable("an h5ad or zarr")
    names = [name for name in ("X", "raw/X", "raw.X") if name in store]
    names += [f"layers/{name}" for name in store.get("layers", ())]
    matrices = {name: store[name] for name in names if store[name].attrs.get("encoding-type") != "null"}
    for element in matrices.values():
        _check_matrix(element)
    is_large = sum(map(_count_stored_values, matrices.values())) > MAX_EAGER_VALUES
    has_current_layout = "encoding-type" in store["obs"].attrs and "raw.X" not in store
    # Old layouts are read correctly, and anndata's warnings about them concern their authors.
    with warnings.catch_warnings(action="ignore", category=anndata.OldFormatWarning):
        warnings.filterwarnings("ignore", "Moving element", FutureWarning)
        if has_current_layout and (is_large if options.lazy == "auto" else options.lazy):
            return _open_store(store, matrices)
        advice = "Pass lazy=True to leave the matrices on disk." if has_current_layout else "Use a larger machine."
        require_memory(_count_stored_bytes(store), advice)
        adata = load()
    for matrix in (adata.X, *adata.layers.values(), None if adata.raw is None else adata.raw.X):
        check_sparse_structure(matrix)
    if adata.raw is not None:
        _restore_raw_index(adata.raw.var)
    return adata


def _open_store(store: Any, matrices: dict[str, Any]) -> AnnData:
    """Return `store` with its `matrices` on disk, and without the large entries of its other slots."""
    require_memory(_count_stored_bytes(store["obs"]) + _count_stored_bytes(store["var"]))
    obs, var = read_elem(store["obs"]), read_elem(store["var"])
    on_disk = {name: element if _is_array(element) else sparse_dataset(element) for name, element in matrices.items()}
    raw = None
    if "raw/X" in on_disk:
        raw = {"X": on_disk["raw/X"], "var": _restore_raw_index(pd.DataFrame(read_elem(store["raw/var"])))}
    for name, matrix in on_disk.items():
        check_name_count(len(obs), matrix.shape[0], "cells")
        check_name_count(len(raw["var"] if raw and name == "raw/X" else var), matrix.shape[1], "genes")
    slots, omitted = {slot: dict[str, Any]() for slot in _MAPPING_SLOTS}, []
    for slot, entries in slots.items():
        for name in store.get(slot, ()):
            if _count_stored_bytes(store[slot][name]) <= _MAX_ENTRY_BYTES:
                entries[name] = read_elem(store[slot][name])
            else:
                omitted.append(f"{slot}[{name!r}]")
    omission = f" Not loaded: {format_names(omitted)}." if omitted else ""
    log_note(f"The matrices stay on disk and are read in chunks.{omission}")
    layers = {name.removeprefix("layers/"): matrix for name, matrix in on_disk.items() if name.startswith("layers/")}
    return AnnData(on_disk.get("X"), obs=obs, var=var, layers=layers, raw=raw, **slots)


def _restore_raw_index(var: pd.DataFrame) -> pd.DataFrame:
    """Return `var`, indexed in place by its column "_index", which SeuratDisk does not mark as the index of raw."""
    if "_index" in var:
        var.index = pd.Index(var.pop("_index")).rename(None)
    return var


def _is_array(element: Any) -> bool:
    return isinstance(element, h5py.Dataset | zarr.Array)


def _count_stored_values(element: Any) -> int:
    return math.prod((element if _is_array(element) else element["data"]).shape)


def _count_stored_bytes(element: Any) -> int:
    if _is_array(element):
        return math.prod(element.shape or ()) * element.dtype.itemsize
    return sum(_count_stored_bytes(element[name]) for name in element)


def _check_matrix(element: Any) -> None:
    if isinstance(element, zarr.Array):
        _check_dense_chunks(element)
    elif not _is_array(element):
        require_memory(_count_stored_bytes(element["indptr"]))
        check_pointers(pointers := element["indptr"][...], element["indices"].shape[0], element["data"].shape[0])
        if isinstance(element, zarr.Group):
            _check_sparse_chunks(element, pointers)


def _find_absent_chunks(array: Any) -> np.ndarray:
    """Return a mask over the grid of chunk files or, in a sharded `array`, of shard files.

    zarr omits a chunk that holds only the fill value and keeps no list of those that it wrote, so only the adjacent
    values can distinguish a lost chunk from one of zeros.
    """
    grid = [math.ceil(size / step) for size, step in zip(array.shape, array.shards or array.chunks, strict=True)]
    is_absent = [not (array.store.root / _get_chunk_key(array, index)).exists() for index in np.ndindex(*grid)]
    return np.array(is_absent, bool).reshape(grid)


def _get_chunk_key(array: Any, index: tuple[int, ...]) -> str:
    return f"{array.path}/{array.metadata.encode_chunk_key(index)}"


def _check_sparse_chunks(matrix: Any, pointers: np.ndarray) -> None:
    """Raise `InputError` if the `indices` or `data` of `matrix` lack a chunk where zeros are implausible."""
    for array in (matrix["indices"], matrix["data"]):
        (step,) = array.shards or array.chunks
        for first, end in np.flatnonzero(np.diff([0, *_find_absent_chunks(array), 0])).reshape(-1, 2).tolist():
            start, stop = first * step, min(end * step, array.size)
            if array.basename == "indices":  # no cell has two entries for the first gene
                is_zeros = bool(np.isin(np.arange(start + 1, stop), pointers).all())
            else:  # true zeros are unlikely to start and stop at chunk boundaries
                is_zeros = any(array[adjacent] == 0 for adjacent in (start - 1, stop) if 0 <= adjacent < array.size)
            if not is_zeros:
                raise build_corruption_error(f"its part {_get_chunk_key(array, (first,))} is missing")


def _check_dense_chunks(array: Any) -> None:
    """Raise `InputError` if `array` lacks a chunk whose border is too dense for it to be zeros. Warn of any other."""
    is_absent, steps = _find_absent_chunks(array), array.shards or array.chunks
    for index in map(tuple, np.argwhere(is_absent).tolist()):
        bounds = [
            slice(position * step, min((position + 1) * step, size))
            for position, step, size in zip(index, steps, array.shape, strict=True)
        ]
        borders = [array[border] for border in _find_borders(index, bounds, steps, is_absent)]
        zero_fraction = np.mean(np.concatenate(borders, axis=None) == 0) if borders else 1.0
        probability = is_absent.size * zero_fraction ** math.prod(bound.stop - bound.start for bound in bounds)
        if probability < _MIN_PROBABILITY or (is_absent.all() and array.basename == "X"):
            raise InputError(
                f"its chunk {_get_chunk_key(array, index)} is missing, and the rest of the matrix does not suggest "
                "that it held only zeros. Copy the store again or, if it is complete, save it as an h5ad."
            )
    if is_absent.any():
        log_warning(
            f"{array.path} lacks {is_absent.sum():,} of its {is_absent.size:,} chunks. zarr omits chunks of zeros, and "
            "the adjacent values are consistent with that, so they are read as zeros."
        )


def _find_borders(
    index: tuple[int, ...], bounds: list[slice], steps: tuple[int, ...], is_absent: np.ndarray
) -> Iterator[tuple[slice, ...]]:
    """Yield the strip of each stored neighbour that touches the chunk at `index`, which spans `bounds`."""
    for axis, direction in product(range(len(index)), (-1, 1)):
        neighbour = (*index[:axis], index[axis] + direction, *index[axis + 1 :])
        if 0 <= neighbour[axis] < is_absent.shape[axis] and not is_absent[neighbour]:
            width = math.ceil(_BORDER_FRACTION * steps[axis])
            start = bounds[axis].stop if direction > 0 else bounds[axis].start - width
            yield *bounds[:axis], slice(start, start + width), *bounds[axis + 1 :]
