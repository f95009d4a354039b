"""Draws the rows that have a plot, from their saved results alone."""

from pathlib import Path

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from .results import RowResult, Series
from .statistics import summarize

# The background is transparent, so each of these has to show on white and on near black.
INK = "#78818b"
COLOURS = ("#2f81f7", "#d1690a", "#a371f7", "#1f9d6b")
MARKERS = "osD^"
STYLE = {
    "font.size": 10,
    "text.color": INK,
    "axes.edgecolor": INK,
    "axes.labelcolor": INK,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "xtick.color": INK,
    "ytick.color": INK,
    "grid.color": INK,
    "grid.alpha": 0.25,
    "svg.fonttype": "none",
    # The same results then give the same file.
    "svg.hashsalt": "lamella",
}


def _curves_of(row: RowResult) -> dict[str, list[Series]]:
    curves: dict[str, list[Series]] = {}
    for series in row.series.values():
        if series.curve and series.samples:
            curves.setdefault(series.curve, []).append(series)
    return curves


def _draw_curve(axes: Axes, name: str, points: list[Series], colour: str, marker: str) -> None:
    sizes = [point.x for point in points]
    summaries = [summarize(point) for point in points]
    medians = [summary.median for summary in summaries]
    lowest, highest = zip(*((one.lowest, one.highest) for one in summaries), strict=True)
    label = f"{name}: {medians[-1]:,.0f} {points[-1].unit} at {sizes[-1]:,g} MiB"
    axes.plot(sizes, medians, color=colour, marker=marker, markersize=5, label=label)
    axes.fill_between(sizes, lowest, highest, color=colour, alpha=0.15, linewidth=0)
    axes.set_xticks(sizes, [f"{size:,g}" for size in sizes])


def _draw_curves(figure: Figure, row: RowResult) -> None:
    axes = figure.subplots()
    axes.set(xscale="log", yscale="log", title=f"{row.title}: median and range")
    axes.set(xlabel="Unflushed writes (MiB)", ylabel="Longest stall (ms)")
    for (name, points), *look in zip(_curves_of(row).items(), COLOURS, MARKERS, strict=False):
        _draw_curve(axes, name, points, *look)
    axes.xaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_minor_locator(NullLocator())
    low, high = axes.get_ylim()
    ticks = [step * 10.0**power for power in range(-2, 6) for step in (1, 3)]
    ticks = [tick for tick in ticks if low <= tick <= high]
    axes.set_yticks(ticks, [f"{tick:,g}" for tick in ticks])
    axes.grid(axis="y")
    axes.legend(frameon=False, loc="upper center", bbox_to_anchor=(0.5, -0.2), ncols=2, fontsize=9)


def _draw_timeline(figure: Figure, row: RowResult) -> None:
    curves = _curves_of(row)
    panels = figure.subplots(len(curves), sharex=True, sharey=True, squeeze=False)[:, 0]
    for axes, (name, (series,)), colour in zip(panels, curves.items(), COLOURS, strict=False):
        axes.stairs(series.samples, color=colour, linewidth=1.5, baseline=None)
        for mark in series.marks:
            axes.axvline(mark, color=INK, linewidth=0.8, linestyle=":")
        axes.set_title(f"{name}; seconds without commits: {series.samples.count(0)}")
    panels[0].set_ylim(bottom=0)
    panels[-1].set_xlabel(f"Seconds, with a dotted line at each snapshot\n{row.caveat}")
    figure.supylabel("Commits in each second", fontsize=10)


def draw(row: RowResult, path: Path) -> None:
    height, painter = (3.8, _draw_curves) if row.plot == "curves" else (4.6, _draw_timeline)
    with rc_context(STYLE):
        figure = Figure(figsize=(6.4, height), layout="constrained")
        painter(figure, row)
        figure.savefig(path, transparent=True, metadata={"Date": None, "Creator": None})
