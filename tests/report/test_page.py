import re

import numpy as np
import pandas as pd
from matplotlib.colors import to_rgba_array
from scipy.spatial.distance import pdist

import exprmix as em
from exprmix.pl._style import RenderedFigure, get_palette, render_figure
from exprmix.report.page import Section, build_enrichment_section, render_page

FIGURE = RenderedFigure(b"png", b"pdf")


def render_table_cells(table):
    return re.findall(
        r"<t[hd](?: [^>]*)?>(?:<button>)?(.*?)(?:</button>)?</t[hd]>",
        render_page("", [Section("", tables=[table])], "", 0),
    )


def test_page_escapes_all_text():
    text = '<script>"{{ 7 * 7 }}'
    table = pd.DataFrame({text: [text]}, pd.Index([text], name=f"{text} index"))
    page = render_page(text, [Section(text, [text], [FIGURE], [table], [text])], text, 0)
    assert '<script>"' not in page
    assert "{{ 7 * 7 }}" in page


def test_page_is_self_contained_and_states_version():
    page = render_page("title", [Section("heading", figures=[FIGURE])], "exprmix demo", 3)
    assert all(link.startswith(("#", "data:")) for link in re.findall(r'(?:src|href)="(.*?)"', page))
    assert f"exprmix {em.__version__} with seed 3" in page


def test_table_rounds_numbers_and_hides_unnamed_index():
    table = pd.DataFrame({"n": [12345, 2], "x": [0.123456, np.nan]}, ["a", "b"])
    assert render_table_cells(table) == ["n", "x", "12,345", "0.123", "2", ""]
    assert render_table_cells(table.rename_axis("gene"))[::3] == ["gene", "a", "b"]


def test_enrichment_section_reports_no_significant_sets():
    adata = em.tl.patterns(em.simulate.time_courses((20, 20)), 2, copy=True)
    section = build_enrichment_section(em.tl.enrichment(adata, {"all": adata.var_names}), "Cluster")
    assert not section.tables
    assert section.text[0].startswith("No gene set")


def test_pdf_embeds_truetype_fonts():
    figure = render_figure(em.pl.patterns(em.tl.patterns(em.simulate.time_courses((20, 20)), 2, copy=True)))
    assert figure.pdf.startswith(b"%PDF") and b"/CIDFontType2" in figure.pdf and b"/Type3" not in figure.pdf


def test_palette_is_distinct_under_protanopia_and_deuteranopia():
    # Vienot et al. 1999: the two remaining cone signals, from linear RGB.
    linear = to_rgba_array(get_palette(12))[:, :3] ** 2.2
    for projection in ([[0.112, 0.888, 0], [0.004, -0.004, 1]], [[0.293, 0.707, 0], [-0.022, 0.022, 1]]):
        assert pdist((linear @ np.transpose(projection)).clip(0) ** (1 / 2.2)).min() > 0.08
    assert len(set(get_palette(100))) == 100
