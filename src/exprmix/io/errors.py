"""Conversion of read failures to an `InputError` that names the file and the cause."""

import lzma
import re
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from compression.zstd import ZstdError
from contextlib import contextmanager

from exprmix._core.messages import InputError

_URL = re.compile(
    r"""
    (?P<scheme> [a-z][a-z0-9]+ :/+ )  # pathlib reduces the two slashes to one
    (?: [^/?\#]* @ | [^/?\#:\[]* : (?! \d* (?: [/?\#] | $ ) ) .* @ )?  # user info; the second form has unescaped / ? #
    (?P<host_and_path> .*? )
    (?: (?: [?\#] | ;\w+= ) .* )? $
    """,
    re.IGNORECASE | re.DOTALL | re.VERBOSE,
)


def redact_url(location: object) -> str:
    """Return `location` without the user info, parameters, query and fragment of the URL that it ends with, if any."""
    return _URL.sub(r"\g<scheme>\g<host_and_path>", str(location))


def redact_message(message: str) -> str:
    """Return `message` with each URL redacted. A URL ends at its closing quote or, if unquoted, at whitespace."""
    return re.sub(r"(?<=')\w+:/[^']*|\w+:/\S*", lambda url: redact_url(url[0]), message)


def build_corruption_error(cause: object) -> InputError:
    return InputError(f"the file is damaged or cut short ({str(cause).rstrip('.')}). Download or export it again.")


@contextmanager
def prefix_errors(name: object) -> Iterator[None]:
    """Raise the block's input, memory, system and codec errors as an `InputError` that starts with `name`."""
    name = redact_url(name)
    try:
        yield
    except InputError as error:
        raise InputError(f"{name}: {error}") from error.__cause__
    except MemoryError as error:
        raise InputError(f"{name}: it needs more memory than this process can have. {error}") from error
    except (EOFError, OSError, zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, ZstdError) as error:
        strerror = isinstance(error, OSError) and error.strerror
        raise InputError(f"{name}: {f'{strerror}.' if strerror else build_corruption_error(error)}") from error


@contextmanager
def report_as_corruption() -> Iterator[None]:
    """Raise unexpected errors as corruption: h5py, zarr and anndata propagate whatever their codecs raise."""
    try:
        yield
    except InputError, MemoryError, OSError, Warning:
        raise
    except Exception as error:
        raise build_corruption_error(f"{type(error).__name__}: {error}") from error


def check_name_count(count: int, expected: int, noun: str) -> None:
    if count != expected:
        raise InputError(
            f"it lists {count:,} {noun} for a matrix with {expected:,}. The parts are damaged or from different runs."
        )
