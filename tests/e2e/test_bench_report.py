"""The benchmark's verdicts, from made-up samples. Nothing here is timed."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

RUN = Path(__file__).parents[2] / "bench" / "run.py"


def bound(relation, limit, peer="", kind="target"):
    return {"subject": "ours", "relation": relation, "limit": limit, "peer": peer, "kind": kind}


def report(tmp_path, bounds, error=""):
    series = {
        "ours": {"unit": "ms", "samples": [900, 30, 1, 20, 40]},
        "peer": {"unit": "ms", "samples": [10]},
        "slow": {"unit": "ms", "samples": [90]},
        "absent": {"unit": "ms", "note": "needs root"},
    }
    row = {"name": "row", "table": "T", "title": "Title", "bounds": bounds, "series": series}
    saved = tmp_path / "bench.json"
    saved.write_text(json.dumps({"conditions": {}, "rows": [{**row, "error": error}]}))
    command = [sys.executable, RUN, "--report", "--markdown", "--json", saved]
    return subprocess.run(command, capture_output=True, text=True, check=False)


@pytest.mark.parametrize(
    ("bounds", "verdict"),
    [
        ([bound("at least", 3, "peer")], "met"),
        ([bound("at least", 3.1, "peer")], "missed"),
        ([bound("at most", 30)], "met"),
        ([bound("under", 30)], "missed"),
        ([bound("within", 4, "slow")], "met"),
        ([bound("within", 2, "slow")], "missed"),
        ([bound("within", 2, "peer")], "missed"),
        ([bound("at most", 1, "absent")], "not judged"),
        ([bound("at most", 1, "peer", "aim")], "not reached"),
        ([bound("at most", 1), bound("exceeds by at most", 20, "peer", "or")], "met"),
        ([bound("at most", 1), bound("exceeds by at most", 19, "peer", "or")], "missed"),
    ],
)
def test_the_median_is_judged_and_a_miss_does_not_fail_the_run(tmp_path, bounds, verdict):
    done = report(tmp_path, bounds)
    assert done.returncode == 0, done.stderr
    (line,) = (line for line in done.stdout.splitlines() if line.startswith("| Title"))
    assert "| 30 ms (1 to 900) |" in line
    assert line.endswith(f"| {verdict} |")
    assert "skipped: needs root" in done.stdout


def test_a_broken_row_fails_the_run(tmp_path):
    done = report(tmp_path, [], error="the back end died")
    assert done.returncode == 1
    assert "row broke: the back end died" in done.stdout
