"""The rows of the tables, in their order."""

from . import footprint, snapshot_costs, stalls, throughput

ROWS = (*throughput.ROWS, *footprint.ROWS, *stalls.ROWS, *snapshot_costs.ROWS)
