"""Line charts as SVG. They hold numbers only: names go in the page, which escapes them."""

import io
from collections.abc import Sequence
from typing import NamedTuple

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

BIN_COUNT = 50
AXIS_COLOR = "#8b8fa8"  # readable in the light and the dark color scheme


class ChartSeries(NamedTuple):
    x: Sequence[float]
    y: Sequence[float]
    color: str


def compute_binned_means(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Points [N] -> their means in each nonempty one of `BIN_COUNT` equal bins of `x`."""
    bin_starts = np.linspace(x.min(), x.max(), BIN_COUNT, endpoint=False)
    bins = np.unique(np.digitize(x, bin_starts), return_inverse=True)[1]
    return np.bincount(bins, x) / np.bincount(bins), np.bincount(bins, y) / np.bincount(bins)


def render_chart(series: Sequence[ChartSeries], x_label: str, baselines: Sequence[tuple[float, str]] = ()) -> str:
    """Plot the binned `series`, and a dotted horizontal line for each (value, color) in `baselines`."""
    figure = Figure(figsize=(4.6, 2.7))
    figure.subplots_adjust(0.13, 0.17, 0.98, 0.97)
    axes = figure.add_subplot()
    for line in series:
        x, y = compute_binned_means(np.array(line.x, float), np.array(line.y, float))
        axes.plot(x, y, color=line.color, linewidth=1.8, marker="o" if len(x) < 8 else None, markersize=3)
    for value, color in baselines:
        axes.plot(axes.dataLim.intervalx.copy(), [value] * 2, color=color, linewidth=1.4, linestyle=":")
    axes.set_xlabel(x_label, color=AXIS_COLOR)
    if axes.get_xlim()[1] > 2000:
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.tick_params(colors=AXIS_COLOR, length=0, labelsize=9)
    axes.grid(color=AXIS_COLOR, alpha=0.2)
    axes.spines[:].set_visible(False)
    file, metadata = io.StringIO(), dict.fromkeys(["Creator", "Date", "Format", "Type"])
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(file, format="svg", transparent=True, metadata=metadata)
    return file.getvalue()[file.getvalue().index("<svg") :]
