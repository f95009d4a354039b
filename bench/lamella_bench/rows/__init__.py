"""The rows of the tables, in their order."""

from . import (
    file_diff,
    footprint,
    fuse_file,
    imports,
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
    *imports.ROWS,
    *file_diff.ROWS,
    *store.ROWS,
    *store_memory.ROWS,
)
