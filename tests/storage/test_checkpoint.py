import numpy as np
import pytest

from exprmix._core.messages import InputError
from exprmix.storage.checkpoint import Checkpoint


@pytest.mark.parametrize("array", [np.arange(3), np.array([{}, None]), None])
def test_checkpoint_rejects_existing_user_file(tmp_path, array):
    path = tmp_path / "run.npz"
    path.write_text("notes") if array is None else np.savez(path, values=array)
    with pytest.raises(InputError, match="is not a checkpoint"):
        Checkpoint(path, "data")


def test_checkpoint_resumes_only_if_intact_with_equal_digest(tmp_path):
    def run_stage(digest, value):
        return Checkpoint(tmp_path / "run.npz", digest)("stage", lambda: {"value": value})["value"]

    assert [run_stage("data", 1), run_stage("data", 2), run_stage("other", 3)] == [1, 1, 3]
    (tmp_path / "run.npz").write_bytes((tmp_path / "run.npz").read_bytes()[:100])
    assert run_stage("other", 4) == 4
