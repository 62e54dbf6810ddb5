"""The output directory, which is checked before a run and changed only after the run has succeeded.

A file is replaced only if the same command wrote it and its checksum is unchanged.
"""

import errno
import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from exprmix._core.messages import InputError, format_names
from exprmix.io.sources import Location, is_url
from exprmix.io.writers import replace_atomically

MANIFEST = ".exprmix-results.json"  # for each file, the command that wrote it and its SHA-256
_LOCK, _STAGING, _BACKUP = ".exprmix-lock", ".exprmix-new", ".exprmix-old"
_DISK_FULL_ERRORS = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG}

_Manifest = dict[str, dict[str, str]]


@contextmanager
def results_folder(
    path: Location, command: str, names: Iterable[str], inputs: Iterable[Location | None]
) -> Iterator[Path]:
    """Yield an empty directory, whose files replace the command's results in `path` if the block succeeds.

    Parameters
    ----------
    path
        The output directory. It is created if necessary, and no other run can use it until the block ends.
    command
        The name of the command. Another command's results are never replaced.
    names
        Every file that the command may write, relative to `path` and with forward slashes.
    inputs
        The files and directories that the run reads, which are never replaced.

    Yields
    ------
    The staging directory to write into.
    """
    directory, names = Path(path), list(names)
    sources = [Path(source).expanduser() for source in inputs if source is not None and not is_url(source)]
    with ExitStack() as stack:
        with _report_write_errors(directory):
            stack.enter_context(_lock_directory(directory))
            _roll_back(directory)  # after a run that was killed
            _list_replaceable_files(directory, command, names, sources)
            stack.callback(_roll_back, directory)
            (directory / _STAGING).mkdir()
        try:
            yield directory / _STAGING
        except OSError as error:
            if error.errno not in _DISK_FULL_ERRORS:  # it may concern an input
                raise
            with _report_write_errors(directory):
                raise
        if unlisted := [name for name in _list_files(directory / _STAGING) if name not in names]:
            raise RuntimeError(f"{command} wrote {format_names(unlisted)}, which it did not list among its results.")
        with _report_write_errors(directory):
            _publish_results(directory, command, _list_replaceable_files(directory, command, names, sources))


@contextmanager
def _report_write_errors(directory: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = "it is a file" if directory.is_file() else error.strerror or error
        fix = "Free some disk space, or choose" if error.errno in _DISK_FULL_ERRORS else "Choose"
        raise InputError(
            f"Results cannot be written to {directory}: {cause}. {fix} another output directory. "
            "Any earlier results are unchanged."
        ) from error


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    """Create and lock `directory` for the block. The system releases the lock if the process is killed."""
    created = [path for path in (directory, *directory.parents) if not path.exists()]
    directory.mkdir(parents=True, exist_ok=True)
    lock = FileLock(directory / _LOCK, timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(f"Another run is writing to {directory}. Wait, or choose another output directory.") from None
    try:
        yield
    finally:
        with suppress(OSError):  # Windows cannot delete an open file, and there the release does it
            (directory / _LOCK).unlink()
        lock.release()
        with suppress(OSError):  # succeeds only if the run left nothing
            for path in created:
                path.rmdir()


def _list_replaceable_files(directory: Path, command: str, names: list[str], sources: list[Path]) -> list[str]:
    """Return those of `names` that exist. Raise `InputError` unless all are unchanged results of `command`."""
    manifest, sources = _read_manifest(directory), [source for source in sources if source.exists()]
    for parent in {(directory / name).parent for name in names}:
        if os.path.lexists(parent) and not parent.is_dir():
            raise InputError(f"{parent} is a file, but must be a directory. Choose another output directory.")
    present = [name for name in names if os.path.lexists(directory / name)]
    conflicts: dict[str, list[Path]] = {}
    for name in present:
        target = directory / name
        if target.exists() and any(map(target.samefile, sources)):
            raise InputError(f"The results would replace the input {target}. Choose another output directory.")
        if reason := _find_conflict(target, command, manifest.get(name)):
            conflicts.setdefault(reason, []).append(target)
    if conflicts:
        details = "; and ".join(f"{format_names(targets, 20)}, {reason}" for reason, targets in conflicts.items())
        raise InputError(f"The results would replace {details}. Move that, or choose another output directory.")
    for name in present:
        _move_file(directory, directory, name)  # changes nothing, but fails on Windows if the file is held open
    return present


def _find_conflict(target: Path, command: str, record: dict[str, str] | None) -> str | None:
    if record is None or target.is_symlink() or not target.is_file():
        return "which exprmix has no record of writing"
    if not record:
        return "which an older exprmix wrote, without the checksum that would show any edits"
    if record.get("command") != command:
        return f"which `exprmix {record.get('command')}` wrote"
    return None if _is_unchanged(target, record) else "which has been changed since exprmix wrote it"


def _publish_results(directory: Path, command: str, previous: list[str]) -> None:
    """Move the `previous` results out and then the staged ones in. Moving the manifest commits the change."""
    staging, written = directory / _STAGING, _list_files(directory / _STAGING)
    retained = {name: record for name, record in _read_manifest(directory).items() if name not in previous}
    manifest = retained | {name: {"command": command, "sha256": _compute_checksum(staging / name)} for name in written}
    with replace_atomically(staging / MANIFEST) as partial:
        partial.write_text(json.dumps(manifest, indent=1), encoding="utf-8")
    (directory / _BACKUP).mkdir()
    for name in previous:
        _move_file(directory, directory / _BACKUP, name)
    for name in [*written, MANIFEST]:
        _move_file(staging, directory, name)


def _roll_back(directory: Path) -> None:
    """Undo an uncommitted publication, and delete the temporary directories. This is safe to interrupt and repeat."""
    staging, backup = directory / _STAGING, directory / _BACKUP
    if (staging / MANIFEST).exists() and backup.exists():
        previous = _read_manifest(directory)
        for name, record in _read_manifest(staging).items():
            is_new = record != previous.get(name) or (backup / name).exists()
            if is_new and not (staging / name).exists() and _is_unchanged(directory / name, record):
                _move_file(directory, staging, name)
        for name in _list_files(backup):
            if not os.path.lexists(directory / name):
                _move_file(backup, directory, name)
    for temporary in (backup, staging):
        shutil.rmtree(temporary, ignore_errors=True)


def _move_file(source: Path, destination: Path, name: str) -> None:
    (destination / name).parent.mkdir(parents=True, exist_ok=True)
    try:
        (source / name).replace(destination / name)
    except PermissionError as error:
        parent = source.parent if source.name in (_STAGING, _BACKUP) else source
        raise InputError(
            f"{parent / name} cannot be replaced: it is protected, or open in another program such as Excel. "
            "Close it, or choose another output directory. The earlier results are kept."
        ) from error


def _read_manifest(directory: Path) -> _Manifest:
    """Return the records by file name. Those of version 0.1.0, which stored only sizes, are empty."""
    try:
        records = dict(json.loads((directory / MANIFEST).read_text(encoding="utf-8")))
    except FileNotFoundError, ValueError, TypeError:
        return {}
    return {name: record if isinstance(record, dict) else {} for name, record in records.items()}


def _list_files(directory: Path) -> list[str]:
    return sorted(file.relative_to(directory).as_posix() for file in directory.rglob("*") if file.is_file())


def _is_unchanged(file: Path, record: dict[str, str]) -> bool:
    return file.is_file() and _compute_checksum(file) == record.get("sha256")


def _compute_checksum(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()
