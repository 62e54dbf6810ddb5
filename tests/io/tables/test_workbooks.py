import zipfile

import openpyxl
import pytest
from click.testing import CliRunner

import exprmix as em
from exprmix._core.messages import InputError
from exprmix.cli import main

ROWS = [["gene", "a", "b"], ["g1", 1, 2], ["g2", 3, 4]]


@pytest.fixture
def book():
    book = openpyxl.Workbook()
    for row in ROWS:
        book.active.append(row)
    return book


@pytest.fixture
def save_workbook(tmp_path):
    def save_with_edits(book, *edits):
        """Save `book` with `edits`, which are pairs of old and new XML that openpyxl cannot write."""
        book.save(tmp_path / "draft.xlsx")
        with zipfile.ZipFile(tmp_path / "draft.xlsx") as draft, zipfile.ZipFile(tmp_path / "book.xlsx", "w") as final:
            for name in draft.namelist():
                xml = draft.read(name).decode().replace("<v />", "<v></v>").replace("<v/>", "<v></v>")
                for old, new in edits:
                    xml = xml.replace(old, new)
                final.writestr(name, xml)
        return tmp_path / "book.xlsx"

    return save_with_edits


@pytest.mark.parametrize("result", ["<v></v>", "<v/>", "", "<v>0</v>"])
def test_formulas_without_results_are_refused(book, save_workbook, result, tmp_path):
    book.active["C2"], book.active["C3"] = "=B2*2", "=B3*2"
    path = save_workbook(book, ("<v></v>", result))
    with pytest.raises(InputError, match=r"2 formulas, from cell C2.*recalculate"):
        em.read(path)
    run = CliRunner().invoke(main, ["patterns", str(path), "-o", str(tmp_path / "out")], catch_exceptions=False)
    assert run.exit_code
    assert "without their results" in run.output


def test_formulas_with_results_are_read(book, save_workbook):
    book.active["C2"], book.active["D2"] = "=B2*7", '=""'
    path = save_workbook(book, ("7</f><v></v>", "7</f><v>7</v>"), ('<c r="D2"', '<c r="D2" t="str"'))
    assert em.read(path).X.tolist() == [[1, 3], [7, 4]]


def test_distant_cell_is_rejected_only_if_it_has_a_value(book, save_workbook):
    book.active["XFD1000000"].number_format = "0.0"
    assert em.read(save_workbook(book)).X.tolist() == [[1, 3], [2, 4]]
    book.active["XFD1000000"] = 2
    with pytest.raises(InputError, match="XFD1000000"):
        em.read(save_workbook(book, ("A1:XFD1000000", "A1")))


@pytest.mark.parametrize("state", ["hidden", "veryHidden"])
def test_hidden_sheet_is_read_only_when_named_or_alone(book, save_workbook, state):
    hidden = book.copy_worksheet(book.active)
    hidden.title, hidden.sheet_state, hidden["B2"] = "old", state, 9
    path = save_workbook(book)
    assert (em.read(path).X[0, 0], em.read(path, sheet="old").X[0, 0]) == (1, 9)
    book.active.delete_rows(2, 2)
    assert em.read(save_workbook(book)).X[0, 0] == 9


def test_errors_in_other_sheets_are_ignored(book, save_workbook):
    other = book.create_sheet("other")
    other["A1"], other["XFD1000000"] = "=1+1", 2
    assert em.read(save_workbook(book), sheet="Sheet").shape == (2, 2)
