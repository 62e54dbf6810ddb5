"""R's serialisation format: parsing, and conversion of vectors, data frames and matrices. Nothing is evaluated."""

import sys
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pandas as pd
from rdata.parser import RObject, RObjectType
from rdata.parser._parser import Parser, parse_r_object_info
from scipy import sparse

from exprmix._core.memory import require_memory
from exprmix._core.messages import InputError
from exprmix.io.errors import build_corruption_error
from exprmix.io.matrices import assembly
from exprmix.io.matrices.assembly import build_csr, downcast_floats
from exprmix.io.sources import open_bytes

_CHUNK_BYTES = 1 << 22
_RECURSION_LIMIT = 20_000  # rdata recurses for each object of a workspace
# R's type codes. rdata 1.1 supports only the first, and the others occur in the functions that objects contain.
_CHAR, _WEAK_REFERENCE, _RAW, _PACKAGE, _BASE_NAMESPACE, _UNBOUND = 9, 23, 24, 248, 250, 252
_ATTRIBUTES_FLAG, _LATIN1_FLAG = 1 << 9, 1 << 2
_SECONDS_PER_UNIT = {"Date": 86_400, "POSIXct": 1}


def parse_r_file(path: Path) -> tuple[RValue, bool]:
    """Return the top-level value in `path`, and whether it is a workspace's list of variables."""
    limit = sys.getrecursionlimit()
    with open_bytes(path) as stream:
        if is_workspace := stream.read(2) == b"RD":
            stream.read(5)
        try:
            sys.setrecursionlimit(max(limit, _RECURSION_LIMIT))
            # rdata would expand every compact vector, needed or not, and truncates descending sequences.
            parsed = _StreamParser(stream).parse_all()
        except (NotImplementedError, RecursionError) as error:
            raise InputError(
                f"it is damaged, or holds a part that only R can read ({error}). In R, save the counts alone."
            ) from None
        finally:
            sys.setrecursionlimit(limit)
        if stream.read(2) not in (b"", b"\n"):  # reaching the end also verifies the checksum
            raise build_corruption_error("bytes follow the end of its object")
    return RValue(parsed.object), is_workspace


class _StreamParser(Parser):
    """rdata's parser on a stream. Its own readers hold two more copies of the file, and accept a truncated vector."""

    def __init__(self, stream: BinaryIO) -> None:
        super().__init__(expand_altrep=False)
        self._stream = stream
        self._lookahead: int | None = None
        self._texts: dict[tuple[int, bytes | None], RObject] = {}

    def parse_string(self, length: int) -> bytes:
        if length > _CHUNK_BYTES:
            require_memory(length)
        if length < 0 or len(text := self._stream.read(length)) < length:
            raise build_corruption_error("it ends inside an object")
        return text

    def parse_int(self) -> int:
        number, self._lookahead = self._lookahead, None
        return int.from_bytes(self.parse_string(4), "big", signed=True) if number is None else number

    def _parse_array_values(self, dtype: Any, length: int) -> np.ndarray:
        if length == -1:  # announces a length of 64 bits
            length = int.from_bytes(self.parse_string(8), "big")
        stored = np.dtype(dtype).newbyteorder(">")
        if length * stored.itemsize > _CHUNK_BYTES:
            require_memory(length * stored.itemsize, "If the file is intact, save the counts alone in R.")
        values, step = np.empty(length, dtype), _CHUNK_BYTES // stored.itemsize
        for start in range(0, length, step):
            part = values[start : start + step]
            part[:] = np.frombuffer(self.parse_string(part.nbytes), stored)
        return values

    def parse_R_object(
        self, reference_list: Any = None, bytecode_rep_list: Any = None, info_int: int | None = None
    ) -> RObject:
        references = [] if reference_list is None else reference_list
        if info_int == RObjectType.ATTRLIST.value:  # laid out as a type that rdata supports
            info_int = RObjectType.ATTRLANG.value
        if info_int is not None and (info_int > 238 or info_int in (2, 6, 21)):  # bytecode's types have no flags
            return super().parse_R_object(references, bytecode_rep_list, info_int)
        flags = self.parse_int()
        if flags & 0xFF == _CHAR:
            return self._parse_text(flags)
        if flags & 0xFF in (_WEAK_REFERENCE, _RAW, _PACKAGE, _BASE_NAMESPACE, _UNBOUND):
            return self._skip_object(flags, references)
        self._lookahead = flags
        return super().parse_R_object(references)  # a function inside bytecode restarts the numbering of repeats

    def _parse_text(self, flags: int) -> RObject:
        """Parse a string. Equal strings share one object, since annotation repeats a few words for every cell."""
        length = self.parse_int()
        text = None if length == -1 else self.parse_string(length)
        if (flags, text) not in self._texts:
            self._texts[flags, text] = RObject(parse_r_object_info(flags), text, None)
        return self._texts[flags, text]

    def _skip_object(self, flags: int, references: list[RObject]) -> RObject:
        kind, placeholder = flags & 0xFF, RObject(parse_r_object_info(RObjectType.ANY.value), None, None)
        if kind == _RAW:
            self._parse_array(np.uint8)
        if kind == _PACKAGE:
            self.parse_int()
            self._parse_vector_value(references)
        if kind in (_PACKAGE, _WEAK_REFERENCE):
            references.append(placeholder)
        if flags & _ATTRIBUTES_FLAG:
            self.parse_R_object(references)
        return placeholder


class RValue:
    """One of rdata's nodes, converted on demand. Indexing returns an attribute or, as in R, NULL if it is absent."""

    def __init__(self, node: Any = None) -> None:
        self._node = node = _resolve_reference(node)
        self.kind: str = "NILVALUE" if node is None else node.info.type.name
        self._attributes = node and node.attributes
        if self.kind == "ALTREP":  # a compact vector: its class, its state and its attributes
            altrep_class, self._node, self._attributes = node.value
            self.kind = _decode_symbol(altrep_class.value[0])
            if self.kind.startswith("wrap_"):
                inner = RValue(self._node.value[0])
                self.kind, self._node = inner.kind, inner._node

    @cached_property
    def attributes(self) -> dict[str, RValue]:
        """The attributes, which are also the slots of an S4 object."""
        return dict(_iterate_pairs(self._attributes))

    def __getitem__(self, attribute: str) -> RValue:
        return self.attributes.get(attribute, RValue())

    def has_attributes(self, *names: str) -> bool:
        return all(name in self.attributes for name in names)

    @property
    def classes(self) -> list[str]:
        return self["class"].to_strings()

    @property
    def is_vector(self) -> bool:
        return self.is_numeric or self.kind in ("LGL", "STR", "deferred_string")

    @property
    def is_numeric(self) -> bool:
        return self.kind in ("INT", "REAL", "compact_intseq", "compact_realseq")

    @property
    def is_frame(self) -> bool:
        """Whether this is a data.frame or Bioconductor's DataFrame."""
        return "data.frame" in self.classes or self.has_attributes("listData", "nrows")

    @property
    def is_dense_matrix(self) -> bool:
        is_base_matrix = self.is_numeric and self.has_attributes("dim") and len(self["dim"].to_array()) == 2
        return is_base_matrix or "dgeMatrix" in self.classes

    @property
    def description(self) -> str:
        kinds = {"VEC": "list", "CLO": "function", "ENV": "environment", "NILVALUE": "NULL", "STR": "character"}
        kinds |= {"LGL": "logical", "CPLX": "complex"}
        kind = kinds.get(self.kind, "numeric" if self.is_numeric else "unknown")
        return next(iter(self.classes), kind + " matrix" * self.has_attributes("dim"))

    def list_members(self) -> list[tuple[str, RValue]]:
        """Return the names and values in a list or environment. An unnamed member is named by its 1-based index."""
        if self.kind == "LIST":
            return list(_iterate_pairs(self._node))
        if self.kind == "ENV":
            buckets = self._node.value.frame, *(self._node.value.hash_table.value or ())
            return [pair for bucket in buckets for pair in _iterate_pairs(bucket)]
        if self.kind != "VEC":
            return []
        names = self["names"].to_strings() or [""] * len(self._node.value)
        members = enumerate(zip(names, self._node.value, strict=True), 1)
        return [(name or str(number), RValue(node)) for number, (name, node) in members]

    def get_member(self, name: str) -> RValue:
        return next((value for key, value in self.list_members() if key == name), RValue())

    def to_array(self) -> np.ndarray:
        """Return a vector's elements. NA is None among strings, and otherwise NaN, so integers may become floats."""
        if self.kind == "STR":
            return np.array([_decode_text(node) for node in self._node.value], object)
        if self.kind == "deferred_string":  # an unevaluated as.character() of numbers
            numbers = RValue(self._node.value[0])
            is_integer = numbers.kind in ("INT", "compact_intseq")
            return np.array([_format_number(number, is_integer) for number in numbers.to_array().tolist()], object)
        if self.kind in ("compact_intseq", "compact_realseq"):
            length, start, step = map(int, self._node.value)
            require_memory(16 * length)
            return (start + step * np.arange(length)).astype(np.int32 if self.kind == "compact_intseq" else float)
        if not self.is_vector:
            raise InputError(f"it is damaged or of an unknown layout: a vector was expected, not {self.description}.")
        values = self._node.value
        if np.ma.isMaskedArray(values):
            return np.ma.filled(values.astype(float), np.nan)
        if self.kind == "REAL" and "integer64" in self.classes:
            integers = values.view(np.int64)
            return np.where(is_na, np.nan, integers) if (is_na := integers == -(2**63)).any() else integers
        if self.kind == "REAL":
            values[np.isnan(values)] = np.nan  # R's NA is a signalling NaN, on which NumPy warns
        return values

    def to_strings(self) -> list[str]:
        """Return a vector's elements as strings, or an empty list for any other value."""
        return ["NA" if item is None else str(item) for item in self.to_array().tolist()] if self.is_vector else []

    def get_dimnames(self) -> tuple[list[str], list[str]]:
        """Return the row names and column names of a matrix or data frame."""
        if self.is_frame:
            return self.get_row_names(), [name for name, _ in self.iterate_columns()]
        axes = self["Dimnames" if self.has_attributes("Dimnames") else "dimnames"].list_members()
        return (axes[0][1].to_strings(), axes[1][1].to_strings()) if axes else ([], [])

    def get_row_names(self) -> list[str]:
        """Return a data frame's row names, or an empty list for automatic ones, which R stores as NA and a count."""
        names = self["rownames" if self.has_attributes("listData") else "row.names"]
        return [] if names.is_numeric and np.isnan(names.to_array()[:1]).all() else names.to_strings()

    def iterate_columns(self, prefix: str = "") -> Iterator[tuple[str, Any]]:
        """Yield the name and `to_column` values of each column of a data frame. Nested frames are flattened."""
        for name, value in (self["listData"] if self.has_attributes("listData") else self).list_members():
            if value.is_frame:
                yield from value.iterate_columns(f"{prefix}{name}.")
            else:
                yield prefix + name, value.to_column()

    def to_column(self) -> Any:
        """Return a column that an h5ad can store, or None unless this has one value for each row."""
        if self.has_attributes("values", "lengths"):  # run-length encoded
            runs = self["values"].to_column()
            return None if runs is None else runs.repeat(self["lengths"].to_array())
        if not self.is_vector or (self.has_attributes("dim") and self["dim"].to_array()[1:].prod() != 1):
            return None
        values = self.to_array()
        if "factor" in self.classes:
            return assembly.convert_factor(values, self["levels"].to_array(), ordered="ordered" in self.classes)
        if unit := next((name for name in self.classes if name in _SECONDS_PER_UNIT), None):
            times = pd.to_datetime(values.astype(float) * _SECONDS_PER_UNIT[unit], unit="s", errors="coerce")
            values = times.strftime("%Y-%m-%d" if unit == "Date" else "%Y-%m-%dT%H:%M:%SZ").to_numpy(object)
        elif self.kind == "LGL":
            return assembly.convert_logical(values)
        # anndata can write missing strings only as a categorical.
        return pd.Categorical(values) if values.dtype == object and pd.isna(values).any() else values

    def get_shape(self) -> tuple[int, int]:
        if not self.has_attributes("Dim") and not self.has_attributes("dim"):
            raise self._build_unreadable_error()
        row_count, column_count = self["Dim" if self.has_attributes("Dim") else "dim"].to_array().tolist()
        return row_count, column_count

    def to_dense(self) -> np.ndarray:
        """Return a dense matrix in R's orientation and column-major order."""
        return (self["x"] if self.has_attributes("Dim") else self).to_array().reshape(self.get_shape(), order="F")

    def to_transposed_matrix(self) -> Any:
        """Return R's genes x cells as a dense or CSR matrix of cells x genes."""
        if self.is_dense_matrix:
            return downcast_floats(self.to_dense().T)
        columns = [values for _, values in self.iterate_columns()] if self.is_frame else []
        if columns and all(isinstance(column, np.ndarray) and column.dtype.kind in "if" for column in columns):
            return downcast_floats(np.stack(columns))
        is_partial = self.has_attributes("uplo") or self.has_attributes("diag")  # symmetric or triangular
        if is_partial or not self.has_attributes("Dim", "x") or not self["x"].is_numeric:
            raise self._build_unreadable_error()
        shape, values = self.get_shape(), self["x"].to_array()
        if self.has_attributes("i", "p"):
            return build_csr(values, self["i"].to_array(), self["p"].to_array(), shape[::-1])
        require_memory(24 * len(values) + 8 * shape[1])
        if self.has_attributes("j", "p"):
            return build_csr(values, self["j"].to_array(), self["p"].to_array(), shape).T.tocsr()
        coordinates = self["j"].to_array(), self["i"].to_array()
        if any(indices.dtype.kind != "i" for indices in coordinates):
            raise build_corruption_error("a sparse matrix has NA among its indices")
        summed = sparse.csr_matrix((values, coordinates), shape[::-1])  # checks bounds, and sums duplicates as R does
        return build_csr(summed.data, summed.indices, summed.indptr, summed.shape)

    def _build_unreadable_error(self) -> InputError:
        is_external = self.has_attributes("seed") or "BPCells" in self["class"]["package"].to_strings()
        cause = "whose values are on disk or not yet computed" if is_external else "which only R can read"
        return assembly.UnreadableMatrixError(
            f"its matrix is of class {self.description}, {cause}. "
            'In R, convert the matrix with as(x, "dgCMatrix") and save the object again.'
        )


def _resolve_reference(node: Any) -> Any:
    return node.referenced_object if node is not None and node.info.type.name == "REF" else node


def _iterate_pairs(node: Any) -> Iterator[tuple[str, RValue]]:
    while node is not None and node.info.type.name == "LIST":
        yield _decode_symbol(node.tag) if node.tag else "", RValue(node.value[0])
        node = node.value[1]


def _decode_symbol(node: Any) -> str:
    return _decode_text(_resolve_reference(node).value) or ""


def _decode_text(node: Any) -> str | None:
    if node.value is None:
        return None
    try:
        return node.value.decode("cp1252" if node.info.gp & _LATIN1_FLAG else "utf-8")
    except UnicodeDecodeError:  # unmarked, from a machine with an older encoding
        return node.value.decode("latin-1")


def _format_number(number: float, is_integer: bool) -> str | None:
    """Return `number` as R formats it: a double has 15 digits, and an exponent if that is shorter."""
    if np.isnan(number):
        return None
    if is_integer:
        return str(int(number))
    rounded = float(f"{number:.15g}")
    forms = np.format_float_positional(rounded, trim="-"), np.format_float_scientific(rounded, trim="-")
    return min(forms, key=len).replace("inf", "Inf")
