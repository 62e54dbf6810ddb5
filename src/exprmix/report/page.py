"""The self-contained HTML page: its sections, the data embedded for its charts, and the files written with it."""

from base64 import b64encode
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from importlib.resources import files
from io import BytesIO
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
from anndata import AnnData
from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from exprmix import __version__
from exprmix._core.identifiers import get_gene_symbols
from exprmix._core.messages import allow_duplicate_names, format_names
from exprmix.io import write_h5ad
from exprmix.pl._style import RenderedFigure
from exprmix.stats.qvalues import select_significant

_MAX_GENES, _MAX_GENE_VALUES = 30_000, 1_200_000  # in the gene search
_MAX_CODE = 254  # of a quantised value; 255 is NaN
_MAX_PNG_BYTES, _MAX_PNG_WIDTH = 300_000, 1400

ChartData = Mapping[str, Any]


@dataclass
class Section:
    """A heading over paragraphs, bullet points, a widget of the page's script, figures and tables, in that order.

    A table's index is shown only when it has a name.
    """

    title: str
    text: list[str] = field(default_factory=list)
    figures: list[RenderedFigure] = field(default_factory=list)
    tables: list[pd.DataFrame] = field(default_factory=list)
    bullets: list[str] = field(default_factory=list)
    widget: Literal["map", "state", "gene"] | None = None


def build_enrichment_section(enrichment: pd.DataFrame, group_heading: str) -> Section:
    """Return a section with the top 5 gene sets of each group in `enrichment`, the result of `tl.enrichment`."""
    top = select_significant(enrichment).groupby("group", observed=True).head(5)
    if top.empty:
        return Section("Gene sets", ["No gene set is enriched at a false discovery rate of 5%."])
    table = {
        group_heading: top["group"].astype(str),
        "Gene set": top["gene_set"],
        "Shared": top["overlap"],
        "Set size": top["set_size"],
        "Fold": top["fold_enrichment"],
        "q-value": top["qvalue"],
        "Genes": [format_names(genes.split(", ")) for genes in top["genes"]],
    }
    text = "Up to five sets each, at a false discovery rate of 5%, against the genes that were analysed."
    return Section("Gene sets", [f"{text} enrichment.csv has them all."], tables=[pd.DataFrame(table)])


def get_reader_notes(adata: AnnData) -> list[str]:
    return [*adata.uns.get("read", {}).get("notes", [])]


def select_figures(figures: Mapping[str, RenderedFigure], *names: str) -> list[RenderedFigure]:
    """Return those of `names` that are in `figures`, in the order of `names`."""
    return [figures[name] for name in names if name in figures]


def quantize_rows(table: np.ndarray, *, from_zero: bool = False) -> dict[str, Any]:
    """Return `table` as one byte a value, between each row's minimum (or 0, with `from_zero`) and its maximum."""
    table = np.where(np.isfinite(table), table, np.nan)
    high = np.nan_to_num(np.fmax.reduce(table, axis=1))
    low = 0 * high if from_zero else np.nan_to_num(np.fmin.reduce(table, axis=1))
    span = np.where(high - low > 0, high - low, 1)[:, None]
    codes = np.nan_to_num(np.rint(_MAX_CODE * (table - low[:, None]) / span), nan=_MAX_CODE + 1)
    limits = np.column_stack([low, high]).clip(-3e38, 3e38).astype("<f4")
    return {"width": table.shape[1], "codes": _encode_base64(codes.astype(np.uint8)), "limits": _encode_base64(limits)}


def select_searchable_genes(var: pd.DataFrame, priority: np.ndarray, width: int) -> tuple[np.ndarray, dict[str, Any]]:
    """Return the indices and names of the genes of highest positive `priority` that fit, at `width` values each."""
    eligible = np.flatnonzero(priority > 0)
    limit = min(_MAX_GENES, _MAX_GENE_VALUES // width)
    genes = np.sort(eligible[np.argsort(-priority[eligible], kind="stable")[:limit]])
    names, symbols = var.index.astype(str)[genes], get_gene_symbols(var)[genes]
    return genes, {"symbols": [*symbols], "ids": [] if names.equals(symbols) else [*names], "total": len(var)}


def add_pdf_names(*names: str) -> tuple[str, ...]:
    """Return `names`, followed by the name of the PDF that accompanies each PNG."""
    return (*names, *(name.removesuffix("png") + "pdf" for name in names if name.endswith(".png")))


def write_result_h5ad(adata: AnnData, directory: Path) -> None:
    """Write `adata` without its matrices as result.h5ad."""
    with allow_duplicate_names():
        slots = {slot: dict(getattr(adata, slot)) for slot in ("obsm", "varm", "uns")}
        write_h5ad(AnnData(obs=adata.obs, var=adata.var, **slots), directory / "result.h5ad")


def write_report(
    directory: Path,
    figures: Mapping[str, RenderedFigure],
    title: str,
    sections: Sequence[Section],
    command: str,
    seed: int,
    data: ChartData | None = None,
) -> None:
    """Write report.html, and each of `figures` as a PNG and a PDF, to `directory`."""
    for name, figure in figures.items():
        (directory / name).write_bytes(figure.png)
        (directory / name).with_suffix(".pdf").write_bytes(figure.pdf)
    page = render_page(title, sections, command, seed, data)
    (directory / "report.html").write_text(page, "utf-8", "backslashreplace")  # file names may hold surrogates


def render_page(title: str, sections: Sequence[Section], command: str, seed: int, data: ChartData | None = None) -> str:
    """Return the HTML, with all text escaped and `data` embedded for the widgets.

    The content security policy allows only the page's scripts, by hash.
    """
    names = ["tables.js", "charts.js", "explore.js"] if data else ["tables.js"]
    scripts = [files("exprmix.report").joinpath("templates", name).read_text("utf-8") for name in names]
    environment = Environment(
        loader=PackageLoader("exprmix.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["base64"] = lambda png: _encode_base64(_compress_png(png))
    environment.filters["digest"] = lambda text: f"'sha256-{_encode_base64(sha256(text.encode()).digest())}'"
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters["cell"] = _format_table_cell
    environment.filters["with_named_index"] = lambda table: table.reset_index(drop=not any(table.index.names))
    environment.tests["numeric"] = pd.api.types.is_numeric_dtype
    template = environment.get_template("page.html")
    return template.render(
        title=title, sections=sections, command=command, seed=seed, version=__version__, scripts=scripts, data=data
    )


def _format_table_cell(value: object) -> str:
    if pd.isna(value) is True:
        return ""
    if isinstance(value, bool) or not isinstance(value, Real):
        return str(value)
    return f"{value:,.0f}" if isinstance(value, Integral) or abs(float(value)) >= 1000 else f"{value:.3g}"


def _compress_png(png: bytes) -> bytes:
    """Return a large `png` reduced to 128 colours, which quarters the size of figures with many translucent lines."""
    if len(png) < _MAX_PNG_BYTES:
        return png
    image, buffer = Image.open(BytesIO(png)).convert("RGB"), BytesIO()
    image.thumbnail((_MAX_PNG_WIDTH, 4 * _MAX_PNG_WIDTH))
    image.quantize(128, Image.Quantize.FASTOCTREE).save(buffer, "png")
    return buffer.getvalue()


def _encode_base64(data: np.ndarray | bytes) -> str:
    return b64encode(data if isinstance(data, bytes) else data.tobytes()).decode()
