"""Reader of the expression data in an .rds or .RData: Seurat, SummarizedExperiment, a matrix or a data frame."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import combinations, groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from anndata import AnnData
from scipy import sparse

from exprmix._core.memory import require_memory
from exprmix._core.messages import InputError, format_names, log_note, log_warning
from exprmix.io.errors import build_corruption_error, check_name_count, report_as_corruption
from exprmix.io.features import classify_declared_types
from exprmix.io.matrices import assembly
from exprmix.io.matrices.assembly import assemble_assay, build_annotation, select_assay, select_main_layer
from exprmix.io.matrices.r_values import RValue, parse_r_file
from exprmix.io.options import ReadOptions, select_choice
from exprmix.io.tables.rows import FIELD_DELIMITER, Row
from exprmix.io.tables.table import has_genes_in_columns, read_table

_MAX_LIST_DEPTH = 3
_CHUNK_CELLS = 1_000_000
_Assay = tuple[Mapping[str, Callable[[], Any]], list[str], pd.DataFrame]  # layer loaders, cell names and `var`


class _LayerPart(NamedTuple):
    """A layer of a Seurat 5 assay, such as counts.1, with masks of the assay's cells and genes that it stores."""

    name: str
    matrix: RValue
    cells: np.ndarray
    genes: np.ndarray


@report_as_corruption()
def read_r_file(path: Path, sample_name: str, options: ReadOptions) -> AnnData:
    """Return cells x genes from the object in `path` that `options.sample` selects."""
    value, assay_name = _select_object(*parse_r_file(path), options.sample)
    options = replace(options, sample=assay_name)
    if _has_assays(value):
        options.check_applicable(f"a {value.description} object", "sample")
        return (_read_seurat if _is_seurat(value) else _read_experiment)(value, assay_name)
    if value.is_dense_matrix or value.is_frame:
        return _read_dense_table(value, sample_name, options)
    options.check_applicable("a sparse matrix from R", "genes_in")
    matrix, (genes, cells) = value.to_transposed_matrix(), value.get_dimnames()
    if has_genes_in_columns(pd.Index(genes), pd.Index(cells), (), options):
        matrix, genes, cells = matrix.T.tocsr(), cells, genes
    obs = build_annotation(cells, matrix.shape[0], (), "cells")
    return AnnData(matrix, obs, build_annotation(genes, matrix.shape[1], (), "genes"))


def _is_seurat(value: RValue) -> bool:
    return value.has_attributes("assays", "meta.data") or "seurat" in value.classes


def _has_assays(value: RValue) -> bool:
    return _is_seurat(value) or value.has_attributes("assays", "colData")


def _is_expression_data(value: RValue) -> bool:
    # Readable or not: Matrix's classes, SparseArray, DelayedArray and BPCells.
    is_s4_matrix = value.kind == "S4" and any(map(value.has_attributes, ("Dim", "dim", "seed")))
    return _has_assays(value) or value.is_dense_matrix or is_s4_matrix or value.is_frame


def _find_objects(container: RValue, depth: int) -> Iterator[tuple[str, RValue]]:
    for name, value in container.list_members():
        if _is_expression_data(value):
            yield name, value
        elif value.kind == "VEC" and depth > 1:
            yield from ((f"{name}/{inner}", item) for inner, item in _find_objects(value, depth - 1))


def _index_by_name(members: Iterable[tuple[str, RValue]]) -> dict[str, RValue]:
    by_name: dict[str, RValue] = {}
    for name, value in members:
        by_name[assembly.make_unique_name(name, by_name)] = value
    return by_name


def _select_object(root: RValue, is_workspace: bool, requested: str | None) -> tuple[RValue, str | None]:
    """Return the object and the assay name that `requested` selects, as OBJECT, OBJECT/ASSAY or ASSAY."""
    if _is_expression_data(root):
        return root, requested
    if not (objects := _index_by_name(_find_objects(root, _MAX_LIST_DEPTH))):
        members = format_names(f"{name} ({value.description})" for name, value in root.list_members()) or "nothing"
        raise InputError(
            f"it holds {members if is_workspace else f'an R object of class {root.description}'}, and no Seurat "
            "object, SummarizedExperiment, matrix of numbers or data frame. In R, save the counts alone with saveRDS."
        )
    names, assay = list(objects), None
    containers = [name for name in names if _has_assays(objects[name])]
    if requested is None:  # Read10X and edgeR return lists
        names = containers or [name for name in names if name in ("Gene Expression", "counts")] or names
    elif requested not in objects and requested.rpartition("/")[0] in containers:
        requested, _, assay = requested.rpartition("/")
    elif requested not in objects and len(containers) == 1:
        requested, assay = containers[0], requested
    assembly.log_selection("object", selected := select_choice(names, requested, "sample"), objects)
    return objects[selected], assay


def _read_seurat(seurat: RValue, requested_assay: str | None) -> AnnData:
    if not seurat.has_attributes("assays"):
        raise InputError("it is an object of Seurat 2 or earlier. In R, run UpdateSeuratObject and save it again.")
    assays = dict(seurat["assays"].list_members())
    derived = [name for name, assay in assays.items() if assay.has_attributes("SCTModel.list")]
    assay = assays[select_assay(list(assays), requested_assay, "assay", derived)]
    loaders, cells, var = _read_v5_assay(assay) if assay.has_attributes("layers") else _read_v3_assay(assay)
    adata = assemble_assay(loaders, _read_seurat_obs(seurat, cells), var)
    if len(images := seurat["images"].list_members()) > 1:
        log_note(f"Left out the positions, since they are on several images: {format_names(dict(images))}.")
    elif images:
        _add_image_positions(adata, *images[0])
    return adata


def _read_v3_assay(assay: RValue) -> _Assay:
    """Read an assay of Seurat 3 or 4, which has a slot for each matrix. An unused slot is empty."""
    if not assay.has_attributes("counts", "data"):
        raise InputError(f"its assay is of the unknown class {assay.description}. In R, save the counts alone.")
    slots = {name: assay[name] for name in ("counts", "data") if 0 not in assay[name].get_shape()}
    main = slots[select_main_layer(slots)]
    genes, cells = main.get_dimnames()
    if mismatched := [name for name, slot in slots.items() if slot.get_dimnames() != (genes, cells)]:
        log_note(f"Left out layers whose cells or genes differ from those of the counts: {format_names(mismatched)}.")
    names, columns = assay["meta.features"].get_row_names(), list(assay["meta.features"].iterate_columns())
    var = build_annotation(genes, main.get_shape()[0], columns if names in ([], genes) else (), "genes")
    if columns and names not in ([], genes):  # meta.features follows the slot data, which may have fewer genes
        var = var.join(build_annotation(names, len(names), columns, "genes"))
    return {name: slot.to_transposed_matrix for name, slot in slots.items() if name not in mismatched}, cells, var


def _read_seurat_obs(seurat: RValue, cells: list[str]) -> pd.DataFrame:
    names, columns = seurat["meta.data"].get_row_names(), list(seurat["meta.data"].iterate_columns())
    if not names:  # a tibble or a merge has replaced the table, and may have reordered it
        log_warning("Left out meta.data, which has lost its cells' names. In R, set its rownames and save it again.")
        names, columns = cells, []
    obs = build_annotation(names, len(names), columns, "cells")
    if names != cells:
        if not obs.index.is_unique or not pd.Index(cells).isin(names).all():
            raise build_corruption_error("its meta.data does not name the cells of its assay")
        if len(cells) < len(names):
            log_warning(f"Left out {len(names) - len(cells):,} cells that have no counts in this assay.")
        obs = obs.loc[cells].copy()
    identities = seurat["active.ident"]  # the only record of cell types that were given with RenameIdents
    if len(identities["levels"].to_strings()) > 1 and "ident" not in obs:
        by_cell = pd.Series(identities.to_column(), identities["names"].to_strings() or names)
        if by_cell.index.is_unique:
            obs["ident"] = by_cell.reindex(obs.index)
    return obs


def _add_image_positions(adata: AnnData, image_name: str, image: RValue) -> None:
    if (centroids := image["boundaries"].get_member("centroids")).has_attributes("coords", "cells"):
        positions = pd.DataFrame(centroids["coords"].to_dense(), centroids["cells"].to_strings())
        # Seurat 5.1 to 5.3 store a spot's image row as x, and swap the axes to plot. Later versions set this slot.
        if "VisiumV2" in image.classes and image["coords_x_orientation"].to_strings() != ["horizontal"]:
            positions = positions.iloc[:, ::-1]
    else:
        table = pd.DataFrame(dict(image["coordinates"].iterate_columns()), image["coordinates"].get_row_names())
        positions = table.filter(["imagecol", "imagerow"] if "imagecol" in table else ["x", "y"])
    if positions.shape[1] == 2 and positions.index.is_unique and adata.obs_names.isin(positions.index).all():
        adata.obsm["spatial"] = positions.loc[adata.obs_names].to_numpy(np.float64)
    else:
        log_note(f"Left out the positions, since the image {image_name} does not give one for each cell.")


def _read_v5_assay(assay: RValue) -> _Assay:
    """Read an assay of Seurat 5, whose layers may be split into parts: counts.1, counts.2."""
    (cells, cell_masks), (genes, gene_masks) = _read_membership(assay["cells"]), _read_membership(assay["features"])
    stored = [(name, matrix) for name, matrix in assay["layers"].list_members() if not name.startswith("scale.data")]
    layers = _group_parts([_LayerPart(name, matrix, cell_masks[name], gene_masks[name]) for name, matrix in stored])
    if _has_overlap(main := layers[main_name := select_main_layer(layers)]):
        raise InputError(
            f"its layers {format_names(part.name for part in main)} hold the same cells and genes, so they cannot be "
            "joined. In R, remove all but the raw counts and save it again."
        )
    coverage = cell_mask, gene_mask = _compute_coverage(main)
    loaders = {
        name: partial(_merge_parts, parts, *coverage)
        for name, parts in layers.items()
        if not _has_overlap(parts) and all(map(np.array_equal, _compute_coverage(parts), coverage, strict=True))
    }
    if mismatched := [name for name in layers if name not in loaders]:
        log_note(f"Left out layers whose cells or genes differ from those of {main_name}: {format_names(mismatched)}.")
    if not gene_mask.all():
        log_warning(f"Left out {(~gene_mask).sum():,} genes that the layer {main_name} lacks.")
    var = build_annotation(genes, len(genes), assay["meta.data"].iterate_columns(), "genes")
    if len(main) > 1:
        log_note(f"Joined the layers {format_names(part.name for part in main)}.")
        _annotate_feature_types(var, main, gene_mask)
    return loaders, np.array(cells, object)[cell_mask].tolist(), var[gene_mask].copy()


def _read_membership(table: RValue) -> tuple[list[str], dict[str, np.ndarray]]:
    names, layers = table.get_dimnames()
    return names, dict(zip(layers, table.to_array().reshape(len(layers), len(names)) == 1, strict=True))


def _group_parts(parts: list[_LayerPart]) -> dict[str, list[_LayerPart]]:
    """Return `parts` by layer. If counts.corrected overlaps a part named counts, it is a separate layer."""
    by_name, layers = {part.name: part for part in parts}, dict[str, list[_LayerPart]]()
    for part in parts:
        stem = part.name.partition(".")[0]
        is_separate = stem not in ("counts", "data") or (stem in by_name and _has_overlap([part, by_name[stem]]))
        layers.setdefault(part.name if is_separate else stem, []).append(part)
    return layers


def _has_overlap(parts: list[_LayerPart]) -> bool:
    return any((a.cells & b.cells).any() and (a.genes & b.genes).any() for a, b in combinations(parts, 2))


def _compute_coverage(parts: list[_LayerPart]) -> tuple[np.ndarray, np.ndarray]:
    return np.any([part.cells for part in parts], axis=0), np.any([part.genes for part in parts], axis=0)


def _annotate_feature_types(var: pd.DataFrame, parts: list[_LayerPart], gene_mask: np.ndarray) -> None:
    """Set `var["feature_types"]` from the names of the layers that divide the same cells by feature.

    Seurat makes a layer of each feature type that Read10X returns, such as `counts.Antibody Capture`. Merging and
    splitting append the sample to that name.
    """
    typed = [part for part in parts if sum((part.cells & other.cells).any() for other in parts) > 1]
    if typed:
        types = [[*part.name.split("."), ""][1] for part in typed]
        var["feature_types"] = np.select([part.genes for part in typed], types, "")
        other_types = classify_declared_types(pd.DataFrame({"feature_types": types}))[0]
        other_names = {part.name for part, kind in zip(typed, other_types, strict=True) if kind}
        is_other = np.any([part.genes & (part.name in other_names) for part in parts], axis=0)
        parts = [part for part in parts if part.name not in other_names]
        if len(mixed := var.index[is_other & _compute_coverage(parts)[1]]):
            raise InputError(
                f"the features {format_names(mixed)} are genes in one layer and of another type in another. "
                "In R, put each feature type in its own assay and save the object again."
            )
        gene_mask = gene_mask & ~is_other
    if absent_count := (gene_mask & ~np.all([part.genes for part in parts], axis=0)).sum():
        log_warning(f"{absent_count:,} genes are absent from some of these layers. As in JoinLayers, they are 0 there.")


def _merge_parts(parts: list[_LayerPart], cell_mask: np.ndarray, gene_mask: np.ndarray) -> Any:
    matrices = [part.matrix.to_transposed_matrix() for part in parts]
    for part, matrix in zip(parts, matrices, strict=True):
        check_name_count(part.cells.sum(), matrix.shape[0], f"cells in {part.name}")
        check_name_count(part.genes.sum(), matrix.shape[1], f"genes in {part.name}")
    if len(matrices) == 1:
        return matrices[0]
    require_memory(3 * 8 * sum(matrix.size for matrix in matrices))
    for index, (part, matrix) in enumerate(zip(parts, map(sparse.csr_matrix, matrices), strict=True)):
        genes = np.flatnonzero(part.genes[gene_mask]).astype(np.int32)[matrix.indices]
        matrices[index] = sparse.csr_matrix((matrix.data, genes, matrix.indptr), (matrix.shape[0], gene_mask.sum()))
    stacked = sparse.vstack(matrices, "csr")
    cells = np.concatenate([np.flatnonzero(part.cells[cell_mask]) for part in parts])
    # The product reorders the rows, and sums those of a cell whose genes are in several parts.
    merged = sparse.csr_matrix((np.ones(len(cells), stacked.dtype), (cells, np.arange(len(cells))))) @ stacked
    merged.sort_indices()
    return merged


def _read_experiment(root: RValue, requested: str | None) -> AnnData:
    """Read a SummarizedExperiment, or a subclass such as SingleCellExperiment."""
    experiment = _select_experiment(root, requested)
    fields = experiment["assays"][".xData"]  # older versions keep the assays in an environment
    lists = experiment["assays"]["data"], fields.get_member(".->data"), fields.get_member("data")
    assay_list = next((item["listData"] for item in lists if item.has_attributes("listData")), RValue())
    assays = _index_by_name(assay_list.list_members())
    matrix_genes, matrix_cells = assays[select_main_layer(assays)].get_dimnames()
    columns = list(root["colData"].iterate_columns())
    if experiment is not root:
        columns += experiment["colData"].iterate_columns()
    cells = root["colData"].get_row_names() or dict(columns).get("Barcode", matrix_cells)  # as from read10xCounts
    obs = build_annotation(list(map(str, cells)), int(root["colData"]["nrows"].to_array()[0]), columns, "cells")
    names, row_data = experiment["NAMES"], experiment["elementMetadata"]
    if experiment.has_attributes("rowRanges"):
        row_data = (ranges := experiment["rowRanges"])["elementMetadata"]
        names = ranges["partitioning" if ranges.has_attributes("partitioning") else "ranges"]["NAMES"]
    gene_count = int(row_data["nrows"].to_array()[0])
    var = build_annotation(names.to_strings() or matrix_genes, gene_count, row_data.iterate_columns(), "genes")
    adata = assemble_assay({name: assay.to_transposed_matrix for name, assay in assays.items()}, obs, var)
    positions = root["int_colData"]["listData"].get_member("spatialCoords")  # of a SpatialExperiment
    if positions.is_dense_matrix and positions.get_shape()[1] > 1:
        adata.obsm["spatial"] = positions.to_dense().astype(float)
    return adata


def _select_experiment(root: RValue, requested: str | None) -> RValue:
    """Return `root` or an alternative experiment. After conversion from Seurat, the main one may be SCT, not RNA."""
    alternatives = root["int_colData"]["listData"].get_member("altExps")["listData"].list_members()
    (main,) = root["int_metadata"].get_member("mainExpName").to_strings() or ["main"]
    if not alternatives and main == "main" and requested is None:
        return root
    experiments = {main: root} | {name + "_" * (name == main): item["se"] for name, item in alternatives}
    return experiments[select_assay(list(experiments), requested, "experiment", default=main)]


def _read_dense_table(value: RValue, sample_name: str, options: ReadOptions) -> AnnData:
    """Read a dense matrix or data frame through the rows that write.csv would write, so the table rules apply."""
    options.check_applicable("a matrix or data frame from R", "genes_in", "column")
    if value.is_frame:
        row_names, (column_names, arrays) = value.get_row_names(), _stack_columns(value)
    else:
        (row_names, column_names), arrays = value.get_dimnames(), [value.to_dense()]
    row_count, column_count = len(arrays[0]) if arrays else 0, sum(array.shape[1] for array in arrays)
    if not row_count or not column_count:
        raise InputError("its table is empty.")
    if not row_names and all(array.dtype != object for array in arrays):
        log_warning("The table has no row names, so its rows are numbered unless a column names them.")
    if not column_names:
        log_warning("The matrix has no column names, so its columns are numbered.")
    row_names = row_names or [str(number) for number in range(1, row_count + 1)]
    column_names = column_names or [f"column_{number}" for number in range(1, column_count + 1)]
    check_name_count(len(row_names), row_count, "rows")
    check_name_count(len(column_names), column_count, "columns")
    rows = _format_rows(["", *column_names], [np.array(row_names, object)[:, None], *arrays])
    return read_table(rows, sample_name, replace(options, header=True))


def _stack_columns(frame: RValue) -> tuple[list[str], list[np.ndarray]]:
    """Return the headings of `frame`, and each run of numeric or of text columns as one array."""
    columns = list(frame.iterate_columns())
    if omitted := [name for name, values in columns if values is None]:
        log_warning(f"Left out columns that are lists or matrices: {format_names(omitted)}.")
    arrays = [_convert_column(values) for _, values in columns if values is not None]
    runs = [np.stack(list(run)).T for _, run in groupby(arrays, lambda array: array.dtype == object)]
    return [name for name, values in columns if values is not None], runs


def _convert_column(values: Any) -> np.ndarray:
    if isinstance(values, np.ndarray) and values.dtype.kind in "if":
        return values
    words = {True: "TRUE", False: "FALSE"}
    return np.array(["NA" if pd.isna(item) else words.get(item, item) for item in values], object)


def _format_rows(header: list[str], arrays: list[np.ndarray]) -> Iterator[Row]:
    yield Row(1, FIELD_DELIMITER.join(header))
    step = 1 + _CHUNK_CELLS // len(header)
    for start in range(0, len(arrays[0]), step):
        parts = (_format_array(array[start : start + step]) for array in arrays)
        lines = pc.binary_join_element_wise(*parts, FIELD_DELIMITER).to_pylist()
        yield from (Row(line, text) for line, text in enumerate(lines, start + 2))


def _format_array(array: np.ndarray) -> pa.Array:
    """Return each row of `array` as delimited text. Numbers round-trip, and integers are written without exponents."""
    values = pa.array(array.ravel(), from_pandas=True)
    if array.dtype.kind == "f" and (np.abs(array) < 2**53).all() and (array == np.floor(array)).all():
        values = values.cast(pa.int64())
    cells, offsets = values.cast(pa.string()).fill_null("NA"), np.arange(0, array.size + 1, array.shape[1])
    return pc.binary_join(pa.ListArray.from_arrays(offsets, cells), FIELD_DELIMITER)
