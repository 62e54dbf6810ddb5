import pytest

from exprmix._core.messages import InputError
from exprmix.io import read_gene_sets


def test_gmt_is_read_and_malformed_gmt_is_rejected(tmp_path):
    path = tmp_path / "sets.gmt"
    path.write_bytes("B cells\t\tCD19\tMS4A1\tCD19\t\t\r\n\r\nT\tabout\tCD3E \r\n".encode("utf-8-sig"))
    assert read_gene_sets(path) == {"B cells": ["CD19", "MS4A1"], "T": ["CD3E"]}
    for text, cause in [("", "no gene sets"), ("B,x,CD19\n", "tabs"), ("B\t\tCD19\nB\t\tCD3E\n", "second, different")]:
        path.write_text(text)
        with pytest.raises(InputError, match=f"sets.gmt: .*{cause}"):
            read_gene_sets(path)
