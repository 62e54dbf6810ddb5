"""A file of the completed stages of a fit, from which an interrupted run resumes."""

import zipfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from exprmix._core.messages import InputError, logger
from exprmix.io.writers import replace_atomically

_DIGEST_KEY = "exprmix_checkpoint"


class Checkpoint:
    def __init__(self, path: Path, digest: str) -> None:
        """`digest` identifies the data and the options. Stages that were saved with another digest are ignored."""
        self._path = path
        self._arrays: dict[str, Any] = {_DIGEST_KEY: digest}
        if not path.exists():
            return
        # A zip starts with its first member's name, which identifies a checkpoint even if the rest is damaged.
        with path.open("rb") as file:
            if path.suffix != ".npz" or _DIGEST_KEY.encode() not in file.read(64):
                raise InputError(f"{path} is not a checkpoint, and would be overwritten. Name a new .npz file.")
        with suppress(zipfile.BadZipFile, ValueError, EOFError), np.load(path, allow_pickle=False) as archive:
            if archive.get(_DIGEST_KEY) == digest:
                self._arrays = dict(archive)
                logger.info("Resuming from the checkpoint of an earlier run.")
                return
        logger.info("The checkpoint is damaged, or from other data or settings, so it is not used.")

    def __call__(self, stage: str, compute: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """Return the saved arrays of `stage`. If there are none, call `compute` and save its result first."""
        prefix = f"{stage}."
        if not any(name.startswith(prefix) for name in self._arrays):
            self._arrays |= {prefix + name: value for name, value in compute().items()}
            with replace_atomically(self._path) as temporary_path, temporary_path.open("wb") as file:
                np.savez(file, **self._arrays)
        return {name.removeprefix(prefix): value for name, value in self._arrays.items() if name.startswith(prefix)}
