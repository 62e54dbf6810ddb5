import os
import subprocess
import sys

import exprmix as em
from exprmix._core import progress


def test_cp1252_console_gets_escaped_text_without_control_codes(tmp_path):
    em.simulate.time_courses((5, 5)).to_df().T.to_csv(tmp_path / "時間.csv")
    arguments = ["patterns", tmp_path / "時間.csv", "-k", "2", "--iterations", "2000", "-o", tmp_path / "結果"]
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    process = subprocess.run([sys.executable, "-m", "exprmix", *arguments], capture_output=True, env=environment)
    assert process.returncode == 0 and rb"\u7d50\u679c" in process.stdout
    assert b"Annealing: started." in process.stderr
    assert b"\r" not in process.stderr.replace(b"\r\n", b"\n") and b"\x1b" not in process.stderr
    assert "時間.csv" in (tmp_path / "結果/report.html").read_text("utf-8")


def test_redirected_progress_logs_each_stage_once_and_throttles_updates(capsys, monkeypatch):
    clock = [0]
    monkeypatch.setattr(progress.time, "monotonic", lambda: clock[0])
    with em.show_progress():
        for _ in range(2):
            assert list(progress.track_progress("ab", "Reading", "blocks")) == ["a", "b"]
        for _ in progress.track_progress(range(5), "Fitting", "starts"):
            clock[0] += 20
            list(progress.track_progress(range(3), "Inner", "sweeps"))
    lines = ["Reading: started.", "Fitting: started.", "Fitting: 2 of 5 starts.", "Fitting: 4 of 5 starts."]
    assert capsys.readouterr().err.splitlines() == lines


def test_terminal_shows_progress_bar_only_when_enabled(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    list(progress.track_progress(range(3), "Silent", "starts"))
    with em.show_progress():
        list(progress.track_progress(range(3), "Fitting", "starts"))
    assert capsys.readouterr().err.startswith("\rFitting:")
