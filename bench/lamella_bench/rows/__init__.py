"""The rows of the tables, in their order."""

from . import (
    file_diff,
    footprint,
    fuse_file,
    imports,
    memory_pause,
    snapshot_costs,
    stalls,
    store,
    store_memory,
    throughput,
)

ROWS = (
    *throughput.ROWS,
    *fuse_file.ROWS,
    *footprint.ROWS,
    *stalls.ROWS,
    *snapshot_costs.ROWS,
    *memory_pause.ROWS,
    *imports.ROWS,
    *file_diff.ROWS,
    *store.ROWS,
    *store_memory.ROWS,
)
