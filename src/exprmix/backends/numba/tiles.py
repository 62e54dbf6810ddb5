"""Kernels that build and rearrange the tiled layout.

A *panel* is 64 cells or genes, each in one *lane*; an item's *slot* is 64 * panel + lane. Dense data is stored as
[panel, row, lane]. A *tile* holds the non-zero counts of one cell panel and one gene panel. Its entries begin at
`starts[cell panel, gene panel]` of `counts` and `positions`, and a position is 64 * cell lane + gene lane.
"""

import numpy as np

from exprmix._core.jit import jit

PANEL = 64
type Tiles = tuple[np.ndarray, np.ndarray, np.ndarray]  # starts, positions, counts


@jit
def pack_entries(
    indptr: np.ndarray,
    indices: np.ndarray,
    data: np.ndarray,
    row_in_slot: np.ndarray,
    gene_slots: np.ndarray,
    tiles: Tiles,
) -> None:
    """Sort CSR entries into tiles. A value of -1 is padding in `row_in_slot`, and an omitted gene in `gene_slots`."""
    starts, positions, counts = tiles
    cursors, entry_count = np.empty(starts.shape[1], np.uint64), np.uint64(0)
    for panel in range(starts.shape[0]):
        for tile in range(len(cursors)):
            cursors[tile] = 0
        for lane in range(PANEL):
            row = row_in_slot[panel * PANEL + lane]
            if row >= 0:
                for entry in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
                    slot = gene_slots[np.uint32(indices[entry])]
                    if slot >= 0 and data[entry] != 0:
                        cursors[np.uint32(slot >> 6)] += np.uint64(1)
        for tile in range(len(cursors)):
            size = cursors[tile]
            starts[panel, tile] = cursors[tile] = entry_count
            entry_count += size
        for lane in range(PANEL):
            row = row_in_slot[panel * PANEL + lane]
            if row >= 0:
                for entry in range(np.uint64(indptr[row]), np.uint64(indptr[row + 1])):
                    slot = gene_slots[np.uint32(indices[entry])]
                    if slot >= 0 and data[entry] != 0:
                        target = cursors[np.uint32(slot >> 6)]
                        cursors[np.uint32(slot >> 6)] = target + np.uint64(1)
                        positions[target] = lane * PANEL + (slot & 63)
                        counts[target] = data[entry]


@jit
def select_cells(tiles: Tiles, new_slots: np.ndarray, source_panels: np.ndarray, new_tiles: Tiles) -> None:
    """Copy each cell's entries to its slot in `new_slots`, or drop them if that is -1.

    `source_panels` has each new panel's first and last old panel. The arrays of `new_tiles` need one extra element,
    because the branchless loop writes every entry and then advances only past those selected.
    """
    (starts, positions, counts), (new_starts, new_positions, new_counts) = tiles, new_tiles
    target = np.uint64(0)
    for panel in range(len(new_starts)):
        for tile in range(starts.shape[1] - 1):
            new_starts[panel, tile] = target
            for source in range(source_panels[panel, 0], source_panels[panel, 1] + 1):
                for entry in range(starts[source, tile], starts[source, tile + 1]):
                    slot = new_slots[np.uint64(source * PANEL + (positions[entry] >> 6))]
                    position = (slot & 63) * PANEL + (positions[entry] & 63)
                    new_positions[target], new_counts[target] = position, counts[entry]
                    target += np.uint64(slot >> 6 == panel)
        new_starts[panel, -1] = target


@jit
def scale_cells(starts: np.ndarray, positions: np.ndarray, slot_scales: np.ndarray, counts: np.ndarray) -> None:
    for panel in range(starts.shape[0]):
        for entry in range(starts[panel, 0], starts[panel, -1]):
            counts[entry] *= slot_scales[panel * PANEL + (positions[entry] >> 6)]


@jit
def copy_to_panels(table: np.ndarray, slots: np.ndarray, panels: np.ndarray, first_row: int, row_count: int) -> None:
    """Copy `table` (items x `row_count`) into rows of `panels`. An axis of length 1 is broadcast."""
    item_step, row_step = table.shape[0] > 1, table.shape[1] > 1
    for item in range(len(slots)):
        panel, lane = np.uint64(slots[item] >> 6), np.uint64(slots[item] & 63)
        for row in range(row_count):
            value = table[np.uint64(item * item_step), np.uint64(row * row_step)]
            panels[panel, np.uint64(first_row + row), lane] = value


@jit
def copy_from_panels(panels: np.ndarray, slots: np.ndarray, table: np.ndarray) -> None:
    for item in range(len(slots)):
        panel, lane = np.uint64(slots[item] >> 6), np.uint64(slots[item] & 63)
        for row in range(table.shape[1]):
            table[item, row] = panels[panel, row, lane]


@jit
def add_totals_and_histogram(
    tiles: Tiles,
    bin_values: np.ndarray,
    exact_bins: int,
    bins_per_doubling: int,
    totals: np.ndarray,
    histogram: np.ndarray,
) -> None:
    """Add each count to its cell slot's total, and to its gene's histogram so as to preserve the gene's total.

    The bins are arguments because the kernel cache would miss a change to a constant outside this directory.
    """
    starts, positions, counts = tiles
    for panel in range(starts.shape[0]):
        for tile in range(starts.shape[1] - 1):
            for entry in range(starts[panel, tile], starts[panel, tile + 1]):
                count, gene = counts[entry], np.uint64(tile * PANEL + (positions[entry] & 63))
                totals[np.uint64(panel * PANEL + (positions[entry] >> 6))] += count
                if count < exact_bins:
                    lower = np.int64(count)
                    share = np.float64(count - lower)
                else:
                    lower = np.int64(exact_bins + np.log2(count / exact_bins) * bins_per_doubling)
                    share = (count - bin_values[lower]) / (bin_values[lower + 1] - bin_values[lower])
                histogram[np.uint64(lower), gene] += 1 - share
                if share:
                    histogram[np.uint64(lower + 1), gene] += share
