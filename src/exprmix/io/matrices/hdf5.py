"""Readers of the HDF5 formats: 10x, loom and h5Seurat, and the dispatch to h5ad and h5mu."""

from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pandas as pd
from anndata import AnnData, read_h5ad
from scipy import sparse

from exprmix._core.memory import require_memory
from exprmix._core.messages import InputError, format_names, log_note, log_warning
from exprmix.io.errors import check_name_count, report_as_corruption
from exprmix.io.matrices import assembly
from exprmix.io.matrices.anndata_store import read_h5mu, read_store
from exprmix.io.options import ReadOptions, select_choice

HDF5_SIGNATURES = (b"\x89HDF\r\n\x1a\n", b"MuData (format-version=")  # h5mu starts with a user block
_LOOM_CHUNK_VALUES = 1 << 22
_LOOM_GENE_KEYS = (
    "Gene",
    "var_names",
    "gene_names",
    "gene_name",
    "GeneName",
    "gene",
    "Accession",
    "gene_ids",
    "gene_id",
)
_LOOM_CELL_KEYS = ("CellID", "obs_names", "cell_names", "cell_id", "CellName", "barcode", "Barcode")
_R_INTEGER_NA, _R_LOGICAL_NA = -(2**31), 2


@report_as_corruption()
def read_hdf5(path: Path, options: ReadOptions) -> AnnData:
    """Return cells x genes from the HDF5 file at `path`, whose top-level groups identify its format."""
    with ExitStack() as cleanup:
        file = cleanup.enter_context(h5py.File(path, "r"))
        require_filters(file)
        if "row_attrs" in file:
            options.check_applicable("a loom file")
            return _read_loom(file)
        if "mod" in file:
            adata = read_h5mu(file, options)
        elif "assays" in file and "cell.names" in file:
            options.check_applicable("an h5Seurat file", "sample")
            return _read_h5seurat(file, options.sample)
        elif "obs" in file and "var" in file:
            adata = read_store(file, partial(read_h5ad, path), options)
        else:
            options.check_applicable("a 10x HDF5 file", "genome")
            return _read_10x(file, options.genome)
        if options.lazy:  # matrices on disk keep the file open until they are collected
            cleanup.pop_all()
        return adata


def require_filters(file: h5py.File) -> None:
    """Raise `InputError` if a dataset of `file` needs a filter that is absent. HDF5 would report it as corruption."""

    def check_dataset(_: str, item: Any) -> None:
        pipeline = item.id.get_create_plist() if isinstance(item, h5py.Dataset) else None
        for code, _flags, _values, name in map(pipeline.get_filter, range(pipeline.get_nfilters())) if pipeline else ():
            if not h5py.h5z.filter_avail(code):
                with suppress(ImportError):
                    import_module("hdf5plugin")  # registers its filters
            if not h5py.h5z.filter_avail(code):
                raise InputError(
                    f"{item.name} is compressed with the HDF5 filter {code} {name.decode(errors='replace')[:40]!r}, "
                    "which is not installed. Run `pip install hdf5plugin`, or save the file with gzip compression."
                )

    file.visititems(check_dataset)


def _load_array(dataset: h5py.Dataset) -> np.ndarray:
    require_memory(dataset.nbytes)
    return dataset[()]


def _decode_strings(values: Any) -> np.ndarray:
    return np.array([item.decode(errors="replace") if isinstance(item, bytes) else item for item in values], object)


def _load_names(dataset: h5py.Dataset, expected_count: int, noun: str) -> list[str]:
    check_name_count(len(dataset), expected_count, noun)
    return list(map(str, _decode_strings(_load_array(dataset).tolist())))


def _read_10x(file: h5py.File, genome: str | None) -> AnnData:
    """Read either of Cell Ranger's layouts, which CellBender and Xenium also write."""
    groups = [name for name, item in file.items() if isinstance(item, h5py.Group) and "barcodes" in item]
    if not groups:
        raise InputError(
            f"this HDF5 file is not an h5ad, h5mu, h5Seurat, loom or 10x count matrix: "
            f"it holds {format_names(file) or 'nothing'}. Export the counts in one of those formats."
        )
    if "matrix" in groups and "features" in file["matrix"]:
        group, features = file["matrix"], file["matrix/features"]
        names, columns = features["name"], {"gene_ids": "id", "feature_types": "feature_type", "genome": "genome"}
        if "gene_id" in features:  # a probe matrix, whose `id` is GENE_ID|GENE_NAME|HASH
            columns |= {"gene_ids": "gene_id", "gene_name": "gene_name", "probe_ids": "id"}
            log_note("Its features are probes. The feature_bc_matrix files of the same run have the counts by gene.")
    else:  # before Cell Ranger 3: one group for each genome
        group = features = file[select_choice(groups, genome, "genome")]
        names, columns, genome = group["gene_names"], {"gene_ids": "genes"}, None
    gene_count, cell_count = map(int, _load_array(group["shape"]))
    obs = pd.DataFrame(index=pd.Index(_load_names(group["barcodes"], cell_count, "barcodes")))
    data = {key: _load_names(features[name], gene_count, "genes") for key, name in columns.items() if name in features}
    var = pd.DataFrame(data, pd.Index(_load_names(names, gene_count, "genes")))
    require_memory(12 * max(len(group["data"]), len(group["indices"])))
    values, pointers = assembly.downcast_floats(group["data"][()]), _load_array(group["indptr"]).astype(np.int64)
    indices = group["indices"].astype(np.int32)[()]  # HDF5 clips as it converts, so an out-of-range index stays so
    matrix = assembly.build_csr(values, indices, pointers, (cell_count, gene_count))
    return assembly.select_gene_expression(AnnData(matrix, obs, var), genome)


def _read_loom(file: h5py.File) -> AnnData:
    gene_count, cell_count = file["matrix"].shape
    var = _read_loom_attributes(file["row_attrs"], _LOOM_GENE_KEYS, gene_count, "genes")
    obs = _read_loom_attributes(file["col_attrs"], _LOOM_CELL_KEYS, cell_count, "cells")
    if "Accession" in var and "gene_ids" not in var:
        var["gene_ids"] = var["Accession"].to_numpy()
    layers = {name: _read_loom_matrix(layer) for name, layer in file.get("layers", {}).items() if name}
    return AnnData(_read_loom_matrix(file["matrix"]), obs=obs, var=var, layers=layers)


def _read_loom_attributes(group: h5py.Group, index_keys: tuple[str, ...], size: int, noun: str) -> pd.DataFrame:
    columns = {}
    for name, dataset in group.items():
        if isinstance(dataset, h5py.Dataset) and dataset.ndim == 1 and dataset.dtype.names is None:
            check_name_count(len(dataset), size, noun)
            is_text = dataset.dtype.kind in "OS" or name in index_keys
            columns[name] = _load_names(dataset, size, noun) if is_text else _load_array(dataset)
    if (key := next((name for name in index_keys if name in columns), None)) is None:
        require_memory(100 * size)
        log_warning(f"The loom file does not name its {noun} in {format_names(index_keys)}, so they are numbered.")
    index = columns.pop(key) if key else [str(number) for number in range(size)]
    return pd.DataFrame(columns, index=pd.Index(index))


def _read_loom_matrix(dataset: h5py.Dataset) -> sparse.csr_matrix:
    """Return the transpose of a dense genes x cells `dataset`. Reads align with chunks, so each is inflated once."""
    gene_count, cell_count = dataset.shape
    chunk_width = dataset.chunks[1] if dataset.chunks else 1
    step = chunk_width * max(1, _LOOM_CHUNK_VALUES // max(1, gene_count * chunk_width))
    require_memory(gene_count * min(step, cell_count) * dataset.dtype.itemsize)
    chunks = (sparse.csr_matrix(dataset[:, start : start + step]).T.tocsr() for start in range(0, cell_count, step))
    return sparse.vstack(list(map(assembly.compact_matrix, chunks)), "csr")


def _read_h5seurat(file: h5py.File, requested_assay: str | None) -> AnnData:
    assays = file["assays"]
    derived = [name for name in assays if any("SCTAssay" in kind for kind in _read_attribute(assays[name], "s4class"))]
    assay = assays[assembly.select_assay(list(assays), requested_assay, "assay", derived)]
    if not isinstance(assay.get("features"), h5py.Dataset) or assay["features"].dtype.kind not in "OS":
        raise InputError("its assay does not name its genes. In R, save the object with saveRDS instead.")
    cells, genes = (_load_names(names, len(names), "names") for names in (file["cell.names"], assay["features"]))
    columns = list(_read_seurat_columns(file.get("meta.data", {})))
    if len(file.get("active.ident/levels", ())) > 1 and "ident" not in dict(columns):
        columns.append(("ident", _read_seurat_column(file["active.ident"], is_logical=False)))
    obs = assembly.build_annotation(cells, len(cells), columns, "cells")
    var = assembly.build_annotation(genes, len(genes), _read_seurat_columns(assay.get("meta.features", {})), "genes")
    layers = assay.get("layers", assay)
    loaders = {
        key: partial(_read_seurat_matrix, layers[key], len(genes)) for key in ("counts", "data") if key in layers
    }
    return assembly.assemble_assay(loaders, obs, var)


def _read_seurat_matrix(element: Any, gene_count: int) -> Any:
    """Return cells x genes: R's column-major genes x cells has the same storage order."""
    if isinstance(element, h5py.Dataset):
        return assembly.downcast_floats(_load_array(element))
    values, indices, pointers = (_load_array(element[name]) for name in ("data", "indices", "indptr"))
    gene_count, cell_count = map(int, element.attrs.get("dims", (gene_count, len(pointers) - 1)))
    check_name_count(cell_count, len(pointers) - 1, "cells")
    return assembly.build_csr(values, indices, pointers, (cell_count, gene_count))


def _read_attribute(element: Any, name: str) -> list[str]:
    return _decode_strings(np.atleast_1d(getattr(element, "attrs", {}).get(name, []))).tolist()


def _read_seurat_columns(frame: Any) -> Iterator[tuple[str, Any]]:
    """Yield the name and values of each column of `frame`, which is a group or a compound dataset."""
    table = _load_array(frame) if isinstance(frame, h5py.Dataset) else frame
    names = (table.dtype.names or ()) if table is not frame else [*_read_attribute(frame, "colnames"), *frame]
    for name in dict.fromkeys(names):
        # A slash in a column's name nests it in groups, the outermost of which is not a column.
        if name not in ("_index", "row.names") and not any(other.startswith(f"{name}/") for other in names):
            element = table.get(name) if table is frame else table[name]
            yield name, _read_seurat_column(element, is_logical=name in _read_attribute(frame, "logicals"))


def _read_seurat_column(element: Any, *, is_logical: bool) -> Any:
    if isinstance(element, h5py.Group) and "levels" in element and "values" in element:
        codes, levels = _load_array(element["values"]), _load_array(element["levels"])
        return assembly.convert_factor(_replace_na(codes), _decode_strings(levels))
    values = _load_array(element) if isinstance(element, h5py.Dataset) else element
    if not isinstance(values, np.ndarray) or values.ndim != 1 or values.dtype.names:
        return None
    if values.dtype.kind in "OS":
        return _decode_strings(values)
    if is_logical or "logical" in _read_attribute(element, "s3class"):
        return assembly.convert_logical(np.where(values == _R_LOGICAL_NA, np.nan, _replace_na(values)))
    return _replace_na(values)


def _replace_na(values: np.ndarray) -> np.ndarray:
    is_na = np.isnan(values) if values.dtype.kind == "f" else values.astype(np.int64) == _R_INTEGER_NA
    return np.where(is_na, np.nan, values) if is_na.any() else values.copy()
