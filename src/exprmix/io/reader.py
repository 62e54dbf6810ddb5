"""The entry points: `read` detects one input's format and dispatches on it, and `read_samples` concatenates several."""

import atexit
import os
import re
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from exprmix._core import messages
from exprmix._core.identifiers import get_gene_identifiers, match_names
from exprmix._core.messages import InputError, format_names, log_note, log_warning
from exprmix.io import sources
from exprmix.io.errors import prefix_errors, redact_url
from exprmix.io.features import classify_declared_types, find_type_columns
from exprmix.io.matrices.anndata_store import is_zarr, read_zarr
from exprmix.io.matrices.assembly import make_unique_name
from exprmix.io.matrices.hdf5 import HDF5_SIGNATURES, read_hdf5
from exprmix.io.matrices.matrix_market import MATRIX_NAME, read_matrix_market
from exprmix.io.options import ReadOptions, select_choice
from exprmix.io.output_directory import MANIFEST
from exprmix.io.positions import add_spot_positions, get_coordinates
from exprmix.io.sources import Location, decompress_file, get_base_name, is_url, read_prefix
from exprmix.io.tables.rows import SEPARATORS, is_workbook, open_text, read_text_rows, read_workbook_rows
from exprmix.io.tables.table import read_table
from exprmix.io.values.counts import find_abundances, find_counts

_MAX_SEARCH_DEPTH = 4
_TABLE_OPTIONS = ("genes_in", "column", "header", "decimal")
_STORES = "h5|h5ad|h5mu|h5seurat|loom|zarr"
_SUFFIXES = re.compile(
    rf"(\.(gz|bz2|xz|zst|zip|tar|tgz|txt|tsv|csv|tab|out|sf|mtx|xlsx?|gct|rds|rda|rdata|{_STORES}))+$", re.IGNORECASE
)
_MATRIX_MARKET_SIGNATURE = re.compile(rb".{0,7}%matrixmarket", re.IGNORECASE | re.DOTALL)
_UNSUPPORTED_SIGNATURES = {
    rb"RD[ABX]\d\r?\n|A\r?\n[23]\r?\n\d{6}\r?\n|B\n[\0-\3]{4}": (
        "it is an R object in a text, native or early format. In R, save it again with saveRDS and its defaults."
    ),
    rb"\x80[\x02-\x05]": "it is a pickle, which is never loaded because it can run code. Export it as h5ad or CSV.",
    rb"(?i)\s*<(!doctype html|html|\?xml)": "it is a web page or XML, not data. Use the link to the raw file.",
    rb"version https://git-lfs": "it is a Git LFS pointer, not the data. Run `git lfs pull`.",
    rb"PAR1|ARROW1|\x93NUMPY|%PDF": "its format cannot be read. Export it as h5ad, Matrix Market or CSV.",
    rb"$": "the file is empty.",
}
# Default output names of quantification programs, which do not identify a sample.
_GENERIC_NAME = re.compile(
    r"[_.-]?((sample_)?(filtered|raw)_(feature|gene)_bc_matri(x|ces)(_h5)?|(?<![a-z])matrix)$"
    r"|^(outs|filtered|raw|Gene|GeneFull|Solo\.out|counts_(un)?filtered|cells_x_genes|quant|abundance|adata)$"
)


@messages.capture_messages()
def read(
    path: Location,
    *,
    genes_in: Literal["rows", "columns"] | None = None,
    sheet: str | None = None,
    genome: str | None = None,
    sample: str | None = None,
    column: str | None = None,
    header: bool | None = None,
    separator: str | None = None,
    decimal: Literal[".", ","] | None = None,
    encoding: str | None = None,
    lazy: bool | Literal["auto"] = False,
) -> AnnData:
    """Read an expression file as cells (or samples) x genes.

    Names are kept as written, repeats included, and missing values are NaN. What was inferred and what was omitted
    is logged, and stored in ``uns["read"]["notes"]``. A file that is damaged or ambiguous raises `InputError`,
    as does an option that does not apply to its format.

    Parameters
    ----------
    path
        A file, directory or http(s) URL: h5ad, zarr, h5mu, loom, 10x HDF5, Matrix Market, R's .rds or .RData, h5Seurat,
        delimited text or a spreadsheet, compressed or in an archive.
    genes_in
        Where a table or Matrix Market file has its genes. By default rows, unless the labels indicate otherwise.
    sheet, genome, sample, column
        Selects one where there are several: a workbook's sheet, a 10x file's genome, a matrix in a directory or archive
        (by any distinctive part of its path), an assay, modality or R object (by its name), or a table's column.
    header
        Whether a table's first row names its columns.
    separator, decimal
        A table's field separator and decimal mark.
    encoding
        A text file's encoding.
    lazy
        Leave the matrices of an h5ad, h5mu or zarr on disk. With "auto", only when they store over 50 million values.

    Returns
    -------
    AnnData
        Cells or samples x genes, with gene ids in ``var["gene_ids"]`` where the format has them, and the positions of
        Visium's spots in ``obsm["spatial"]``.
    """
    options = ReadOptions(genes_in, sheet, genome, sample, column, header, separator, decimal, encoding, lazy)
    with prefix_errors(path), ExitStack() as cleanup, messages.allow_duplicate_names():
        local_path = sources.resolve_local_path(path, cleanup)
        if is_url(path) and _MATRIX_MARKET_SIGNATURE.match(read_prefix(local_path)):
            raise InputError("a Matrix Market file needs its gene and cell lists. Download all three to a directory.")
        adata = _read_local_path(local_path, options, cleanup)
        if 0 in adata.shape:
            raise InputError(f"it holds {adata.n_obs:,} cells or samples and {adata.n_vars:,} genes.")
        if lazy is True and (isinstance(adata.X, np.ndarray) or sparse.issparse(adata.X)):
            log_warning("The matrix was loaded into memory: only h5ad (anndata 0.7+), h5mu and zarr can stay on disk.")
        if lazy:  # matrices on disk may be in a temporary copy
            atexit.register(cleanup.pop_all().close)
    log_note(f"Read {get_base_name(path)}: {adata.n_obs:,} cells or samples x {adata.n_vars:,} genes.")
    metadata = adata.uns.get("read")
    adata.uns["read"] = (metadata if isinstance(metadata, dict) else {}) | {"notes": messages.get_captured_messages()}
    return adata


def _get_stem(location: Location) -> str:
    return _SUFFIXES.sub("", get_base_name(location)) or get_base_name(location)


def _read_local_path(path: Path, options: ReadOptions, cleanup: ExitStack, *, is_extracted: bool = False) -> AnnData:
    if is_zarr(path):
        return read_zarr(path, options)
    if path.is_dir():
        selected = _select_file(path, options)
        return _read_local_path(selected, replace(options, sample=None), cleanup, is_extracted=is_extracted)
    if MATRIX_NAME.search(path.name) or _MATRIX_MARKET_SIGNATURE.match(prefix := read_prefix(path)):
        options.check_applicable("a Matrix Market file", "genes_in", "genome", "encoding")
        return add_spot_positions(read_matrix_market(path, options), path)
    if sources.is_compressed(prefix):  # GEO gzips an .rds, which R has compressed already
        prefix = read_prefix(path := decompress_file(path, cleanup))
    if re.match(rb"(RDX[23]\n)?X\n\0\0\0", prefix):
        from exprmix.io.matrices.r_objects import read_r_file  # rdata imports xarray, which is slow

        return read_r_file(path, _get_stem(path), options)
    if prefix.startswith(HDF5_SIGNATURES):
        return add_spot_positions(read_hdf5(decompress_file(path, cleanup), options), path)
    if is_zip := prefix.startswith(sources.ZIP_SIGNATURE):
        path = decompress_file(path, cleanup)
    if is_workbook(path):
        options.check_applicable("a spreadsheet", "sheet", *_TABLE_OPTIONS)
        return read_table(read_workbook_rows(decompress_file(path, cleanup), options.sheet), _get_stem(path), options)
    if is_zip or prefix[257:262] == b"ustar":
        if is_extracted:
            raise InputError(f"it holds another archive, {path.name}. Unpack it first.")
        return _read_local_path(sources.extract_archive(path, cleanup), options, cleanup, is_extracted=True)
    for signature, reason in _UNSUPPORTED_SIGNATURES.items():
        if re.match(signature, prefix):
            raise InputError(reason)
    options.check_applicable("a text table", "separator", "encoding", *_TABLE_OPTIONS)
    with open_text(path, options.encoding) as text:
        rows = read_text_rows(text, [options.separator] if options.separator else SEPARATORS)
        return read_table(rows, _get_stem(path), options)


def _list_files(directory: Path, depth: int) -> list[Path]:
    """Return the files and zarr stores within `depth` levels of `directory`, outside the output of earlier runs."""
    files = []
    for path in sorted(path for path in directory.iterdir() if not path.name.startswith((".", "__MACOSX"))):
        if not path.is_dir() or is_zarr(path):
            files.append(path)
        elif depth > 1 and not (path / MANIFEST).exists():
            files += _list_files(path, depth - 1)
    return files


def _select_file(directory: Path, options: ReadOptions) -> Path:
    """Return the only expression file under `directory`, or the one that `options.sample` or `.genome` selects."""
    files = _list_files(directory, _MAX_SEARCH_DEPTH)
    matrices = [path for path in files if MATRIX_NAME.search(path.name)]
    stores = [path for path in files if re.search(rf"\.({_STORES})(\.gz)?$", path.name, re.IGNORECASE)]
    has_name_lists = any(re.search(r"(barcodes|features|genes)\.(tsv|txt)", path.name) for path in files)
    # Cell Ranger writes each matrix in both formats.
    stores = [path for path in stores if not any(_get_stem(path) in matrix.parts for matrix in matrices)]
    top_level = [path for path in matrices if path.parent == directory]
    if not (candidates := top_level or matrices + stores or ([] if has_name_lists else files)):
        raise InputError("the directory has no matrix. Put matrix.mtx, gzipped or not, beside the genes and barcodes.")
    names = [path.relative_to(directory).as_posix() for path in candidates]
    names = [name for name in names if options.genome in name.split("/")] or names  # Cell Ranger 2's directories
    requested = options.sample
    if requested is not None and requested not in names and (matches := [name for name in names if requested in name]):
        names, requested = matches, None
    selected = select_choice(names, requested, "sample")
    if len(candidates) > 1 or "/" in selected:
        log_note(f"Found {selected}.")
    return directory / selected


@messages.capture_messages()
def read_samples(
    paths: Sequence[Location], *, layer: str | None = None, abundances: bool = False, **options: Any
) -> AnnData:
    """Read each input, find its counts, and concatenate the cells over the genes that all inputs have.

    Parameters
    ----------
    paths
        Files, directories or URLs. With one path, this is `read`.
    layer
        The layer that holds each input's counts. By default it is detected.
    abundances
        Accept TPM and the like, where an input has no counts.
    **options
        As in `read`, but `lazy` applies only to a single h5ad, h5mu or zarr, and is otherwise ignored.

    Returns
    -------
    The counts in ``X``, in memory, with each cell's input in ``obs["sample"]``.
    """
    if not paths:
        raise InputError("Give at least one input.")
    if len(paths) == 1:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The matrix was loaded into memory", messages.ExprmixWarning)
            return read(paths[0], **options)
    options["lazy"] = False
    names = _derive_sample_names(paths)
    matrices, cell_frames, gene_frames, positions = [], [], [], []
    for path in paths:
        adata = read(path, **options)
        messages.add_captured_messages(adata.uns["read"]["notes"])
        with prefix_errors(path):
            counts = (find_abundances if abundances else find_counts)(adata, layer)
        matrices.append(sparse.csr_matrix(counts.matrix))
        cell_frames.append(adata.obs)
        gene_frames.append(counts.var)
        positions += [] if (coordinates := get_coordinates(adata)) is None else [coordinates]
    columns = _match_shared_genes(gene_frames, names)
    for index, shared in enumerate(columns):
        if not np.array_equal(shared, np.arange(matrices[index].shape[1])):
            matrices[index] = matrices[index][:, shared]
    obs = pd.concat(cell_frames)
    if "sample" in obs:
        obs = obs.rename(columns={"sample": (new_name := make_unique_name("original_sample", obs))})
        log_note(f"The inputs' column 'sample' is now {new_name!r}.")
    obs["sample"] = pd.Categorical(np.repeat(names, list(map(len, cell_frames))), names)
    with messages.allow_duplicate_names():
        merged = AnnData(sparse.vstack(matrices, "csr"), obs=obs, var=_merge_var(gene_frames, columns))
    if len(positions) == len(paths):
        merged.obsm["spatial"] = np.vstack(positions)
    log_note(f"Joined {len(paths)} samples ({format_names(names)}): {merged.n_obs:,} cells x {merged.n_vars:,} genes.")
    merged.uns["read"] = {"notes": messages.get_captured_messages()} | ({} if layer is None else {"layer_in_x": layer})
    return merged


def _derive_sample_names(paths: Sequence[Location]) -> list[str]:
    """Return a distinct name for each of `paths`, from as few of its last components as possible."""
    absolute = [str(path) if is_url(path) else os.path.abspath(path) for path in paths]  # noqa: PTH100 - keeps links
    if repeated := [path for path, key in zip(paths, absolute, strict=True) if absolute.count(key) > 1]:
        raise InputError(f"{redact_url(repeated[0])} is given twice. Name each input once.")
    absolute = [*map(redact_url, absolute)]
    parts = [[_GENERIC_NAME.sub("", part) for part in (*Path(path).parent.parts, _get_stem(path))] for path in absolute]
    parts = [list(filter(None, path)) for path in parts]
    for depth in range(1, max(map(len, parts)) + 1):
        for names in (["".join(path[-depth:][:1]) for path in parts], ["/".join(path[-depth:]) for path in parts]):
            if len(set(names)) == len(names):
                return names
    if len(set(absolute)) < len(absolute):  # URLs that differ only in their queries
        return [f"{_get_stem(path)}_{number}" for number, path in enumerate(paths, 1)]
    return [*map(redact_url, paths)]


def _match_shared_genes(frames: list[pd.DataFrame], names: list[str]) -> np.ndarray:
    """Return the column indices (inputs x genes) of the genes that all `frames` have, in the first one's order."""
    columns = np.array([range(len(frames[0])), *(match_names(frames[0], frame, "genes") for frame in frames[1:])])
    columns = columns[:, (columns >= 0).all(axis=0)]
    unmatched = {name: frame.index.delete(shared) for name, frame, shared in zip(names, frames, columns, strict=True)}
    for name, genes in unmatched.items():
        duplicates = genes[genes.duplicated()].unique()
        if repeats := [gene for gene in duplicates if all(gene in other for other in unmatched.values())]:
            raise InputError(
                f"The inputs have different gene lists, and {name} repeats the names {format_names(repeats)}, so they "
                "cannot be matched. Give those genes distinct names, or give every input unique gene ids."
            )
    if 2 * columns.shape[1] < min(frame.index.nunique() for frame in frames):
        examples = (f"{name} has {format_names(var.index[:3])}" for name, var in zip(names[:4], frames, strict=False))
        raise InputError(
            f"The inputs share only {columns.shape[1]:,} genes ({'; '.join(examples)}). They must name genes in the "
            "same way, and tables must have the same orientation."
        )
    for name, genes in unmatched.items():
        if len(genes):
            log_warning(f"Left out {len(genes):,} genes of {name} that another input lacks: {format_names(genes)}.")
    return columns


def _merge_var(frames: list[pd.DataFrame], columns: np.ndarray) -> pd.DataFrame:
    """Return the first input's `var` at `columns`, with the feature types, ids and symbols that only others have."""
    var, *others = (frame.iloc[indices].copy() for frame, indices in zip(frames, columns, strict=True))
    for other in others:
        for name in (*find_type_columns(other), *get_gene_identifiers(other).columns):
            if name not in var:
                var[name] = other[name].array
        # The inputs may have the same column, of which only a later one marks the antibodies.
        types = classify_declared_types(other)[0]
        if (is_unmarked := (types != "") & (classify_declared_types(var)[0] == "")).any():
            var["feature_types"] = np.where(is_unmarked, types, var.get("feature_types", "Gene Expression"))
    return var
