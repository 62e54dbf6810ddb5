"""Opening of the inputs of the commands that take cells."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from exprmix._core.messages import InputError, capture_messages, get_captured_messages

if TYPE_CHECKING:
    from anndata import AnnData

    from exprmix.storage.schema import ResultSchema


def format_input_names(paths: Sequence[str]) -> str:
    from exprmix.io.sources import get_base_name

    return get_base_name(paths[0]) if len(paths) == 1 else f"{len(paths)} samples"


@capture_messages()
def rename_conflicting_slots(adata: AnnData, schema: ResultSchema) -> dict[str, str]:
    """Rename the slots of `adata` that `schema` would overwrite. Return the new name of each renamed `obs` column."""
    new_names = {slot.name: name for slot, name in schema.rename_conflicts(adata).items() if slot.table == "obs"}
    adata.uns["read"]["notes"] = [*adata.uns["read"]["notes"], *get_captured_messages()]
    return new_names


@contextmanager
def open_cells(
    paths: Sequence[str],
    layer: str | None,
    cell_info: Path | None,
    scheduler: str | None,
    threads: int | None,
    reading: dict[str, Any],
) -> Iterator[AnnData]:
    """Yield the cells of `paths`, with progress bars on. Large files stay on disk, for any Dask workers to read."""
    from exprmix import io
    from exprmix._core.progress import show_progress
    from exprmix._core.threads import use_threads
    from exprmix.io.annotations import add_cell_info

    with ExitStack() as stack:
        stack.enter_context(use_threads(threads))
        if scheduler:
            stack.enter_context(_connect_to_scheduler(scheduler))
        adata = io.read_samples([*paths], layer=layer, lazy=True if scheduler else "auto", **reading)
        if cell_info:
            add_cell_info(adata, cell_info)
        if scheduler:
            from exprmix.counts.dask import convert_to_dask

            adata = convert_to_dask(adata)
        stack.enter_context(show_progress())
        yield adata


def _connect_to_scheduler(address: str) -> Any:
    from exprmix.io.errors import redact_url

    try:
        from distributed import Client
    except ImportError:
        raise InputError("--scheduler needs Dask. Install it with: pip install 'exprmix[dask]'") from None
    try:
        return Client(address, timeout=10)
    except (OSError, ValueError) as error:
        url = address if "://" in address else f"tcp://{address}"
        # Dask's message may quote any part of the address.
        detail = f"{address}: {error}" if redact_url(url) == url else redact_url(url)
        raise InputError(f"No Dask scheduler answers at {detail}. Start it, or check the address.") from None
