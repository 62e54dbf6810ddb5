"""Outputs contain no URL credentials, and reports contain no `obs` column that the run did not use."""

import sys
import threading
import traceback
from base64 import b64encode
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from click.testing import CliRunner

import exprmix as em
from exprmix.cli import main
from exprmix.io.errors import redact_url

SECRET = "hunter2"
QUERY = f"?a=b/{SECRET}/c&token={SECRET}#{SECRET}"


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("inputs")
    cells = em.simulate.mixtures(150, 100, 2, depth=1000)
    em.io.write_h5ad(cells, directory / "cells.h5ad")
    em.simulate.time_courses((5, 5)).to_df().T.to_csv(directory / "course.csv")
    (directory / "genes.txt").write_text("\n".join(cells.var_names[:5]))
    return directory


@pytest.fixture
def base_url(input_directory, monkeypatch):
    """The URL, with user name and password, of a server of `input_directory` that requires them."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    class Handler(SimpleHTTPRequestHandler):
        def do_GET(self):
            if self.headers["Authorization"] == "Basic " + b64encode(f"me:{SECRET}@".encode()).decode():
                return super().do_GET()
            return self.send_error(401)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=input_directory)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://me:{SECRET}%40@127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def run_command(tmp_path, monkeypatch):
    def invoke_command(*arguments):
        arguments = [*map(str, arguments), "-o", str(tmp_path / "out")]
        monkeypatch.setattr(sys, "argv", ["exprmix", *arguments])
        return CliRunner().invoke(main, arguments, catch_exceptions=False)

    return invoke_command


def find_files_containing(directory, text):
    encodings = text.encode(), text.encode("utf-16-be")  # the second is for a PDF's metadata
    return {path.name for path in directory.iterdir() if any(map(path.read_bytes().__contains__, encodings))}


@pytest.mark.parametrize(
    ("location", "expected"),
    [
        ("https://host/a b.csv?token=x y", "https://host/a b.csv"),
        ("HTTP://me:p@ss@host:80/a.csv#x", "HTTP://host:80/a.csv"),
        ("https://token@host?next=http://other/a@b", "https://host"),
        ("https://me:p/a?ss@host/a.csv", "https://host/a.csv"),
        ("https://host/a.csv;jsessionid=x", "https://host/a.csv"),
        ("http:/me:x@host/model.h5ad?x", "http:/host/model.h5ad"),
        ("--scheduler=tls://me:x@[::1]:8786", "--scheduler=tls://[::1]:8786"),
        ("https://host:8443/package@1.0/a.csv", "https://host:8443/package@1.0/a.csv"),
        ("C:/run#1/me@lab.csv", "C:/run#1/me@lab.csv"),
        ("MT-?", "MT-?"),
    ],
)
def test_redact_url(location, expected):
    assert redact_url(location) == expected


@pytest.mark.parametrize(
    "arguments",
    [
        "states {cells} {cells}2 -k 2 --exclude-genes={genes}",
        "annotate {cells} {cells} --labels true_state",
        "patterns {course} -k 2",
    ],
)
def test_no_output_has_a_query_or_password(run_command, base_url, tmp_path, arguments):
    urls = {name.split(".")[0]: f"{base_url}/{name}{QUERY}" for name in ("cells.h5ad", "course.csv", "genes.txt")}
    result = run_command(*arguments.format(**urls).split())
    assert result.exit_code == 0 and SECRET not in result.output, result.output
    assert find_files_containing(tmp_path / "out", SECRET) == set()
    assert "report.html" in find_files_containing(tmp_path / "out", "http://127.0.0.1")


@pytest.mark.parametrize(
    "arguments",
    [
        "states {url}",
        "states {url} {url}",
        "states {cells} --cell-info {url}",
        "states {cells} --genes {url}",
        f"states {{cells}} --scheduler unknown://me:{SECRET}@127.0.0.1",
        "project {url} {cells}",
        "deconvolve {url} {cells}",
        "patterns {cells} {url}",
    ],
)
def test_no_error_has_a_query_or_password(run_command, base_url, input_directory, arguments):
    url = f"{base_url}/absent.csv{QUERY},{SECRET}"
    result = run_command(*arguments.format(url=url, cells=input_directory / "cells.h5ad").split())
    assert result.exit_code and "127.0.0.1" in result.output and SECRET not in result.output, result.output


def test_no_traceback_has_a_password_that_was_not_escaped(base_url):
    with pytest.raises(em.InputError, match="not a valid URL") as error:
        em.read(base_url.replace("%40", "/") + "/cells.h5ad")
    assert SECRET not in "".join(traceback.format_exception(error.value))


def test_urls_that_differ_only_in_their_queries_are_numbered_samples(base_url):
    combined = em.io.read_samples([f"{base_url}/cells.h5ad?id={number}{SECRET}" for number in (7, 8)])
    assert [*combined.obs["sample"].cat.categories] == ["cells_1", "cells_2"]


@pytest.mark.parametrize(
    "arguments",
    [
        "states {input} -k 2",
        "project {model} {input} --groupby shown",
        "annotate {input} {input} --labels shown",
        "deconvolve {input} {input} --labels shown --spots",
        "patterns {input} -k 2 --groupby day --fdr 1",
    ],
)
def test_only_result_h5ad_has_columns_that_were_not_named(run_command, tmp_path, arguments):
    adata = em.simulate.mixtures(40, 100, 2, depth=1000, concentration=0.01)
    states = adata.obs["true_state"].cat.codes.to_numpy()
    adata.obs = adata.obs[[]].assign(day=np.arange(40) % 4, shown=np.array(["left", "right"])[states])
    adata.obs["patient"] = np.array([f"{SECRET}a", f"{SECRET}b"])[states]  # it explains the weights best
    adata.obs[f"{SECRET}_age"] = np.linspace(20, 80, 40)
    em.io.write_h5ad(adata, tmp_path / "input.h5ad")
    em.tl.save_model(em.tl.states(adata, 2, copy=True), tmp_path / "model.h5ad")
    result = run_command(*arguments.format(input=tmp_path / "input.h5ad", model=tmp_path / "model.h5ad").split())
    assert result.exit_code == 0, result.output
    expected = set() if arguments.startswith("patterns") else {"result.h5ad"}
    assert find_files_containing(tmp_path / "out", SECRET) == expected
    if "--groupby shown" in arguments:
        assert "report.html" in find_files_containing(tmp_path / "out", "shown")
