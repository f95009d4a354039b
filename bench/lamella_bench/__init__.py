"""The benchmarks: subjects to measure, rows that measure them, statistics and the report."""
