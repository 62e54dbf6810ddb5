"""The report's interactive charts and tables, in headless Chromium."""

import shutil
from io import BytesIO

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image, ImageColor
from playwright.sync_api import sync_playwright

import exprmix as em
from exprmix.cli import main

CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")
HTML_TEXT = '</script><img src=x onerror="throw 1"><b>x</b>'
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")


@pytest.fixture
def open_report(tmp_path):
    """A function that runs a command on an AnnData and opens its report. Any error or request fails the test."""
    errors = []

    def run_and_open(command, adata, *options):
        em.io.write_h5ad(adata, tmp_path / "input.h5ad")
        arguments = [command, tmp_path / "input.h5ad", "-o", tmp_path / "out", *options]
        assert not CliRunner().invoke(main, [*map(str, arguments)], catch_exceptions=False).exit_code
        page.goto((tmp_path / "out/report.html").as_uri())
        return page

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=CHROMIUM).new_page()
        page.on("pageerror", errors.append)
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.on("request", lambda request: request.url.startswith(("file:", "data:")) or errors.append(request.url))
        yield run_and_open
    assert errors == []


def get_series(page, chart_id):
    return page.evaluate("id => document.getElementById(id).chart.series", chart_id)


def get_map_view(page):
    """Return the map's visible region as [[left, right], [bottom, top]]."""
    view = page.evaluate("document.getElementById('map').chart.view")
    return np.array([view["x"], view["y"]])


def find_map_pixels(page, colour):
    """Return the viewport coordinates (pixels x 2) at which the map is drawn in `colour`."""
    canvas = page.locator("#map canvas")
    image = np.array(Image.open(BytesIO(canvas.screenshot())).convert("RGB"))
    box = canvas.bounding_box()
    return np.argwhere((image == ImageColor.getrgb(colour)).all(2))[:, ::-1] + [box["x"], box["y"]]


def drag_mouse(page, start, end):
    page.mouse.move(*start)
    page.mouse.down()
    page.mouse.move(*end, steps=2)
    page.mouse.up()


def check_map_interaction(page):
    """Check hover text, zoom, pan and the legend, on a map whose second series is `HTML_TEXT`, in the left third."""
    other_colour, colour = (series["colour"] for series in get_series(page, "map"))
    pixels, full_view = find_map_pixels(page, colour), get_map_view(page)
    centre = pixels.mean(0)
    assert centre[0] < find_map_pixels(page, other_colour)[:, 0].min()
    page.mouse.move(*centre)
    assert page.inner_text("#map .tooltip") == HTML_TEXT

    drag_mouse(page, centre - 40, centre + 40)
    zoomed_view = get_map_view(page)
    assert 0 < zoomed_view[0, 0] < 50 < zoomed_view[0, 1] < 99 and not len(find_map_pixels(page, other_colour))
    page.click("#map button:text-is('Pan')")
    drag_mouse(page, centre, centre + 30)
    shift = get_map_view(page) - zoomed_view
    assert shift[0, 0] < 0
    np.testing.assert_allclose(shift, shift[0, 0] * np.array([[1, 1], [-1, -1]]))
    page.click("#map button:text-is('Reset')")
    np.testing.assert_array_equal(get_map_view(page), full_view)

    entry = page.locator("#map .legend button").last
    for action, expected in [
        (entry.click, [True, False]),
        (entry.click, [True, True]),
        (entry.dblclick, [False, True]),
    ]:
        action()
        assert [len(find_map_pixels(page, name)) > 0 for name in (other_colour, colour)] == expected


def test_states_report_updates_charts_for_each_control(open_report, tmp_path):
    adata = em.simulate.mixtures(300, 200, 3, concentration=0.02)
    adata.var_names = [HTML_TEXT, *adata.var_names[1:]]
    adata.obs["donor"] = np.where(np.arange(300) < 100, HTML_TEXT, "2020-01-01")
    adata.obsm["spatial"] = np.column_stack([np.arange(300.0), np.arange(300) % 7])
    page = open_report("states", adata, "-k", 3, "--groupby", "donor")
    result = em.read(tmp_path / "out/result.h5ad")
    assert sorted(len(series["x"]) for series in get_series(page, "map")) == sorted(
        result.obs["state_cluster"].value_counts()
    )

    page.select_option("#colour", label="donor")
    page.select_option("#layout", label="Tissue")
    assert sorted(round(max(series["x"])) for series in get_series(page, "map")) == [99, 299]
    assert page.locator("#map .legend button").all_text_contents() == ["2020-01-01", HTML_TEXT[:27] + "…"]

    check_map_interaction(page)

    page.select_option("#state", index=1)
    state = page.input_value("#state").split(":")[0]
    top_marker = result.uns["states"]["markers"].query(f"state == {state!r}")["gene"].iloc[0]
    assert top_marker in page.text_content("#state-text")
    shares = (adata[:, top_marker].to_df() > 0).groupby(result.obs["state_cluster"], observed=True).mean()[top_marker]
    np.testing.assert_allclose(get_series(page, "dots")[0]["shares"][: len(shares)], shares, atol=0.01)

    page.fill("#gene", "")
    page.locator("#gene").press_sequentially(adata.var_names[7].upper())
    levels = 1e4 * result.varm["states"][7]
    np.testing.assert_allclose(sorted(get_series(page, "gene-chart")[0]["x"]), sorted(levels), atol=levels.max() / 200)
    page.locator("#gene-chart rect").first.hover()
    hover_value = float(page.inner_text("#gene-chart .tooltip").split()[-1])
    assert hover_value == pytest.approx(get_series(page, "gene-chart")[0]["x"][0], rel=0.01)
    page.select_option("#colour", label=adata.var_names[7])
    assert max(get_series(page, "map")[0]["values"]) == pytest.approx(levels.max(), rel=0.1)
    page.fill("#gene", HTML_TEXT)
    assert page.text_content("#gene-text").startswith(HTML_TEXT) and not page.locator("img[src=x], p b").count()
    page.fill("#gene", "no such gene")
    assert "No gene of that name" in page.text_content("#gene-text")

    page.set_viewport_size({"width": 380, "height": 700})
    page.wait_for_function("() => document.querySelector('#map canvas').width < 380")
    assert page.evaluate("document.documentElement.scrollWidth") <= 380
    page.reload()
    assert page.evaluate("document.documentElement.scrollWidth") <= 380


def test_patterns_report_searches_genes_and_sorts_tables(open_report):
    adata = em.simulate.time_courses((1200, 30, 200), range(0, 12, 2), replicates=2)
    page = open_report("patterns", adata)
    page.fill("#gene", "gene5")
    assert f"gene5 is in cluster {adata.var['true_pattern']['gene5']}. The q-value" in page.text_content("#gene-text")
    np.testing.assert_allclose(get_series(page, "gene-chart")[1]["y"], adata.X[:, 4], atol=0.02)
    page.locator("#gene-chart circle").last.hover()
    assert page.inner_text("#gene-chart .tooltip") == adata.obs_names[-1]
    assert {"0", "10", "Expression (log)"} < set(page.locator("#gene-chart text").all_text_contents())
    sizes = page.locator("table").first.locator("td:nth-child(2)")
    for direction in (1, -1):
        page.locator("th button:text-is('Genes')").click()
        assert (direction * np.diff([int(text.replace(",", "")) for text in sizes.all_text_contents()]) > 0).all()
