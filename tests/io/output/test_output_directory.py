import json
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

import exprmix as em
from exprmix._core.messages import InputError
from exprmix.cli import main
from exprmix.io import read, results_folder, write_h5ad

NAMES = ("weights.csv", "markers.csv", "result.h5ad", "figures/a.png")


def publish_results(
    directory, text, names=("weights.csv", "figures/a.png"), inputs=(), callback=lambda: None, command="states"
):
    with results_folder(directory, command, NAMES, inputs) as staging:
        for name in names:
            (staging / name).parent.mkdir(exist_ok=True)
            (staging / name).write_text(text)
        callback()


def read_contents(directory):
    files = {file.relative_to(directory).as_posix(): file for file in directory.rglob("*") if file.is_file()}
    return {name: file.read_text() for name, file in files.items() if not name.startswith(".exprmix")}


def take_snapshot(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


def raise_interrupt():
    raise KeyboardInterrupt


def fail_if_called():
    pytest.fail("The run should have been refused before its work.")


def run_command(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def test_new_results_replace_only_previous_results(tmp_path):
    user_files = {"counts.csv": "input", ".checkpoint.npz": "state"}
    publish_results(tmp_path, "old", ["weights.csv", "markers.csv"])
    for name, text in (user_files | {"weights.csv": "old"}).items():  # saved again, but not changed
        (tmp_path / name).write_text(text)
    publish_results(tmp_path, "new", inputs=[tmp_path / "counts.csv", "https://example.org/weights.csv"])
    assert read_contents(tmp_path) == user_files | {"weights.csv": "new", "figures/a.png": "new"}
    assert [path.name for path in tmp_path.glob(".exprmix*")] == [".exprmix-results.json"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda out: (out / "markers.csv").write_text("old"), "markers.csv, which exprmix has no record"),
        (lambda out: (out / "weights.csv").write_text("odd"), "weights.csv, which has been changed"),
        (lambda out: (out / "markers.csv").mkdir(), "markers.csv, which exprmix has no record"),
        (lambda out: (out / "markers.csv").symlink_to("absent"), "markers.csv, which exprmix has no record"),
        (lambda out: (out / ".exprmix-results.json").write_text("{"), "weights.csv, which exprmix has no record"),
        (lambda out: (out / ".exprmix-results.json").write_text('{"weights.csv": 3}'), "weights.csv, which an older"),
        (lambda out: (out / "figures").write_text("mine"), "figures is a file"),
    ],
)
def test_files_without_matching_record_are_rejected_before_the_run(tmp_path, change, message):
    publish_results(tmp_path, "old", ["weights.csv"])
    change(tmp_path)
    before = take_snapshot(tmp_path)
    with pytest.raises(InputError, match=message):
        publish_results(tmp_path, "new", callback=fail_if_called)
    assert take_snapshot(tmp_path) == before


def test_file_edited_during_run_is_preserved(tmp_path):
    publish_results(tmp_path, "old")
    with pytest.raises(InputError, match=r"weights\.csv, which has been changed"):
        publish_results(tmp_path, "new", callback=lambda: (tmp_path / "weights.csv").write_text("mine"))
    assert read_contents(tmp_path) == {"weights.csv": "mine", "figures/a.png": "old"}


def test_commands_with_distinct_files_share_a_directory(tmp_path):
    publish_results(tmp_path, "old")
    with results_folder(tmp_path, "patterns", ["clusters.csv"], []) as staging:
        (staging / "clusters.csv").write_text("other")
    publish_results(tmp_path, "new")
    assert read_contents(tmp_path) == {"weights.csv": "new", "figures/a.png": "new", "clusters.csv": "other"}
    assert json.loads((tmp_path / ".exprmix-results.json").read_text())["clusters.csv"]["command"] == "patterns"


def test_no_command_replaces_the_results_of_another_or_the_users_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_h5ad(em.simulate.mixtures(100, 60, 2), "cells.h5ad")
    em.simulate.time_courses((5, 5)).to_df().T.to_csv("table.csv")
    Path("markers.csv").write_text("mine")
    Path("time_course.csv").write_text("mine")
    assert run_command("states", "cells.h5ad", "-k", 2, "-o", "out").exit_code == 0
    before = take_snapshot(tmp_path)
    for job in ("states", "project", "patterns"):
        monkeypatch.setattr(em.tl, job, lambda *_, **__: fail_if_called())
    for arguments, message in {
        "patterns table.csv -o out": "report.html, which `exprmix states` wrote",
        "project out cells.h5ad -o out": "model.h5ad",
        "states cells.h5ad -o .": "markers.csv, which exprmix has no record",
        "demo -o .": "time_course.csv, which exprmix has no record",
        "demo -o out": "states.png, which `exprmix states` wrote",
    }.items():
        run = run_command(*arguments.split())
        assert run.exit_code == 1 and message in run.stderr
    assert take_snapshot(tmp_path) == before


def test_unlisted_result_raises_runtime_error(tmp_path):
    with pytest.raises(RuntimeError, match=r"unforeseen\.csv"):
        publish_results(tmp_path, "new", ["unforeseen.csv"])
    assert not take_snapshot(tmp_path)


def test_concurrent_run_is_rejected_immediately(tmp_path):
    def start_second_run():
        with pytest.raises(InputError, match="Another run is writing"):
            publish_results(tmp_path, "second", callback=fail_if_called)

    publish_results(tmp_path, "first", callback=lambda: (start_second_run(), start_second_run()))
    assert set(read_contents(tmp_path).values()) == {"first"}


@pytest.mark.parametrize("opened", ["before", "during", "at the last moment"])
def test_file_held_open_preserves_previous_results(tmp_path, monkeypatch, opened):
    publish_results(tmp_path, "old", NAMES)
    before, replace = take_snapshot(tmp_path), Path.replace

    def replace_as_on_windows(source, target):
        if tmp_path / "markers.csv" in (source, target) and (source != target or opened != "at the last moment"):
            raise PermissionError(13, "The process cannot access the file because it is being used by another process")
        return replace(source, target)

    def hold_file_open():
        monkeypatch.setattr(Path, "replace", replace_as_on_windows)

    if opened == "before":
        hold_file_open()
    with pytest.raises(InputError, match=r"markers\.csv cannot be replaced.*Excel"):
        publish_results(tmp_path, "new", NAMES, callback=fail_if_called if opened == "before" else hold_file_open)
    assert take_snapshot(tmp_path) == before


DISK_FULL_SCRIPT = """
import resource, sys
import exprmix as em

cells, hard = em.simulate.mixtures(300, 60), resource.getrlimit(resource.RLIMIT_FSIZE)[1]
for limit in (0, 1000, 5000, 20_000, 50_000):
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, hard))
    try:
        with em.io.results_folder(sys.argv[1], "states", ["weights.csv", "result.h5ad"], []) as staging:
            em.io.write_h5ad(cells, staging / "result.h5ad")
    except em.InputError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on the size of files")
def test_full_disk_raises_one_input_error(tmp_path):
    publish_results(tmp_path, "old", ["weights.csv", "result.h5ad"])
    before = take_snapshot(tmp_path)
    run = subprocess.run([sys.executable, "-c", DISK_FULL_SCRIPT, tmp_path], capture_output=True, text=True)
    assert (run.returncode, run.stderr, run.stdout.count("Free some disk space")) == (0, "", 5)
    assert take_snapshot(tmp_path) == before


def test_interrupted_run_preserves_previous_results(tmp_path):
    publish_results(tmp_path, "old")
    before = take_snapshot(tmp_path)
    for directory in (tmp_path, tmp_path / "new" / "deeper"):
        with pytest.raises(KeyboardInterrupt):
            publish_results(directory, "new", callback=raise_interrupt)
    assert take_snapshot(tmp_path) == before


def test_killed_run_preserves_previous_results_and_is_cleaned_up(tmp_path):
    publish_results(tmp_path, "old", ["weights.csv"])
    code = (
        "import os, sys; from exprmix.io import results_folder\n"
        "with results_folder(sys.argv[1], 'states', ['weights.csv'], []) as staging:\n"
        "    (staging / 'weights.csv').write_text('new'); os._exit(9)"
    )
    assert subprocess.run([sys.executable, "-c", code, tmp_path]).returncode == 9
    assert set(read_contents(tmp_path).values()) == {"old"}
    publish_results(tmp_path, "newer")
    assert [path.name for path in tmp_path.glob(".exprmix*")] == [".exprmix-results.json"]


@pytest.mark.parametrize("moves", range(1, 7))
def test_interrupted_publication_is_rolled_back(tmp_path, monkeypatch, moves):
    publish_results(tmp_path, "old")
    before, allowed, replace = take_snapshot(tmp_path), iter(range(moves)), Path.replace

    def replace_until_killed(source, target):
        if source != target and next(allowed, None) is None:
            raise SystemExit
        return replace(source, target)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Path, "replace", replace_until_killed)
        publish_results(tmp_path, "new", ["weights.csv", "markers.csv", "figures/a.png"])
    assert set(read_contents(tmp_path).values()) != {"old", "new"}
    with pytest.raises(KeyboardInterrupt):
        publish_results(tmp_path, "unfinished", callback=raise_interrupt)
    assert take_snapshot(tmp_path) == before


def test_inputs_are_never_overwritten(tmp_path):
    publish_results(out := tmp_path / "out", "input", ["result.h5ad"])
    (tmp_path / "link.h5ad").symlink_to(out / "result.h5ad")
    for source in (out / "result.h5ad", str(tmp_path / "link.h5ad")):
        with pytest.raises(InputError, match="replace the input"):
            publish_results(out, "new", inputs=[source], callback=fail_if_called)
    assert read_contents(out) == {"result.h5ad": "input"}


def test_output_inside_input_directory_is_not_read_as_input(tmp_path, tenx_h5):
    for text in ("old", "new"):
        assert read(tmp_path).shape == (120, 55)
        publish_results(tmp_path / "out", text, ["result.h5ad"], inputs=[tmp_path])
    assert read_contents(tmp_path / "out") == {"result.h5ad": "new"}


@pytest.mark.parametrize("relative_path", ["file", "file/below"])
def test_unwritable_directory_is_rejected_on_entry(tmp_path, relative_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="cannot be written"):
        publish_results(tmp_path / relative_path, "new", callback=raise_interrupt)
