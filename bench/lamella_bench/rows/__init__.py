"""The rows of the tables, in their order."""

from . import (
    density,
    engines,
    file_diff,
    footprint,
    fuse_file,
    imports,
    listings,
    memory_pause,
    snapshot_costs,
    snapshot_load,
    stalls,
    store,
    store_memory,
    throughput,
)

ROWS = (
    *throughput.ROWS,
    *fuse_file.ROWS,
    *engines.ROWS,
    *footprint.ROWS,
    *stalls.ROWS,
    *snapshot_load.ROWS,
    *snapshot_costs.ROWS,
    *memory_pause.ROWS,
    *density.ROWS,
    *imports.ROWS,
    *file_diff.ROWS,
    *listings.ROWS,
    *store.ROWS,
    *store_memory.ROWS,
)
