"""Access to the bytes of a path or URL: downloads, decompression and archives."""

import os
import re
import shutil
import string
import tarfile
import tempfile
import urllib.request
import zipfile
from base64 import b64encode
from collections.abc import Callable
from compression import bz2, gzip, lzma, zstd
from contextlib import ExitStack
from functools import partial
from http.client import HTTPException, InvalidURL
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO
from urllib.parse import quote, unquote, urlsplit

from exprmix._core.messages import InputError
from exprmix.io.errors import redact_message, redact_url

Location = str | os.PathLike[str]

ZIP_SIGNATURE = b"PK\x03\x04"
# By signature, not by suffix: browsers decompress a .gz and keep its name.
_DECOMPRESSORS: dict[bytes, Callable[..., Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d(1AY&SY|\x17rE8P)": bz2.open,
    rb"\xfd7zXZ": lzma.open,
    rb"\x28\xb5\x2f\xfd": partial(zstd.open, options={zstd.DecompressionParameter.window_log_max: 31}),  # zstd --long
}
_TIMEOUT_SECONDS = 60
_CHUNK_BYTES = 1 << 20


def is_url(location: Location) -> bool:
    return str(location).lower().startswith(("http://", "https://"))


def get_base_name(location: Location) -> str:
    if is_url(location):
        return PurePosixPath(unquote("".join(redact_url(location).split("/", 3)[3:]))).name.strip(".") or "download"
    return Path(os.path.abspath(location)).name  # noqa: PTH100 - resolve() would follow links to another name


def resolve_local_path(location: Location, cleanup: ExitStack) -> Path:
    """Return `location` as a local path. A URL or a pipe is copied to a temporary file, which `cleanup` deletes."""
    if is_url(location):
        return _download_file(str(location), _create_temporary_directory(cleanup) / get_base_name(location))
    path = Path(location).expanduser().absolute()
    if not path.exists():
        raise InputError("there is no such file or directory.")
    if path.is_fifo():  # the readers make several passes
        with path.open("rb") as pipe:
            return _copy_stream(pipe, _create_temporary_directory(cleanup) / path.name)
    return path


def _build_request(url: str) -> urllib.request.Request:
    """Return a request for `url` in ASCII. Its user info is sent as basic authentication, and not after a redirect."""
    parts = urlsplit(url)
    host = parts.netloc.rpartition("@")[2].encode("idna").decode()
    request = urllib.request.Request(quote(parts._replace(netloc=host).geturl(), string.punctuation))
    if parts.username is not None:
        credentials = unquote(f"{parts.username}:{parts.password or ''}").encode()
        request.add_unredirected_header("Authorization", f"Basic {b64encode(credentials).decode()}")
    return request


def _download_file(url: str, target: Path) -> Path:
    # The errors are not chained, because their messages may quote parts of the URL.
    try:
        with urllib.request.urlopen(_build_request(url), timeout=_TIMEOUT_SECONDS) as response:
            size = _copy_stream(response, target).stat().st_size
    except InputError:
        raise
    except (OSError, HTTPException, ValueError) as error:
        is_malformed = isinstance(error, InvalidURL | ValueError)
        cause = "not a valid URL; percent-encode any password" if is_malformed else redact_message(str(error))
        raise InputError(f"the download failed ({cause}). Check the address, or download the file first.") from None
    if response.length:
        raise InputError(f"the download stopped {response.length:,} bytes short. Try again.")
    content_range = response.headers.get("Content-Range", "")
    if (response.status == 206 or content_range) and not content_range.endswith(f"/{size}"):
        raise InputError("the server sent only part of the file. Try again, or download the file first.")
    is_delimited = response.length is not None or response.chunked or content_range
    # The readers of compressed, zip and HDF5 files detect truncation themselves.
    if not (is_delimited or _find_decompressor(target) or read_prefix(target).startswith((ZIP_SIGNATURE, b"\x89HDF"))):
        raise InputError("the server does not give the file's length, so it may be cut short. Download the file first.")
    return target


def is_compressed(prefix: bytes) -> bool:
    return any(re.match(signature, prefix) for signature in _DECOMPRESSORS)


def _find_decompressor(path: Path) -> Callable[..., Any] | None:
    with path.open("rb") as file:
        prefix = file.read(10)
    return next((opener for signature, opener in _DECOMPRESSORS.items() if re.match(signature, prefix)), None)


def open_bytes(path: Path) -> BinaryIO:
    """Return a stream of the decompressed content of `path`."""
    return (_find_decompressor(path) or open)(path, "rb")


def read_prefix(path: Path) -> bytes:
    with open_bytes(path) as stream:
        return stream.read(512)


def decompress_file(path: Path, cleanup: ExitStack) -> Path:
    """Return `path` or, if it is compressed, a decompressed temporary copy: HDF5 and zip readers need to seek."""
    if not _find_decompressor(path):
        return path
    with open_bytes(path) as stream:
        return _copy_stream(stream, _create_temporary_directory(cleanup) / path.stem)


def extract_archive(archive: Path, cleanup: ExitStack) -> Path:
    """Return a temporary directory with the regular files of a zip or tar `archive`."""
    directory = _create_temporary_directory(cleanup)
    try:
        if read_prefix(archive).startswith(ZIP_SIGNATURE):
            with zipfile.ZipFile(archive) as zip_file:
                _require_disk_space(sum(member.file_size for member in zip_file.infolist()), directory)
                zip_file.extractall(directory)
        else:
            with open_bytes(archive) as stream, tarfile.open(fileobj=stream, mode="r|") as tar_file:
                for member in filter(tarfile.TarInfo.isfile, tar_file):
                    _require_disk_space(member.size, directory)
                    tar_file.extract(member, directory, filter="data")
    except NotImplementedError as error:
        raise InputError("the zip's compression method, such as Deflate64, is unsupported. Unpack it first.") from error
    except RuntimeError as error:
        raise InputError("the archive is encrypted. Unpack it first.") from error
    return directory


def _create_temporary_directory(cleanup: ExitStack) -> Path:
    return Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="exprmix-", ignore_cleanup_errors=True)))


def _require_disk_space(size: int, directory: Path, written: int = 0) -> None:
    if 2 * size > shutil.disk_usage(directory).free + written:
        raise InputError("it would fill over half of the free temporary space. Set TMPDIR to a larger disk.")


def _copy_stream(stream: BinaryIO, target: Path) -> Path:
    with target.open("wb") as file:
        while chunk := stream.read(_CHUNK_BYTES):
            file.write(chunk)
            _require_disk_space(file.tell(), target.parent, written=file.tell())
    return target
