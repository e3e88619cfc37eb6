"""The README's chart."""

import matplotlib

matplotlib.use("svg")
import matplotlib.pyplot as plt
from matplotlib.ticker import FuncFormatter

from benchmarks.harness import times


def draw(ratios, path):
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "replaysvc", "font.size": 9})
    figure, axes = plt.subplots(figsize=(8, 0.28 * len(ratios) + 0.9), layout="constrained")
    colours = ["#2a6f97" if label.startswith("add") else "#c1662f" for label in ratios]
    values = list(ratios.values())
    bars = axes.barh(list(ratios), [value - 1 for value in values], left=1, color=colours)
    axes.bar_label(bars, [times(value, 1) for value in values], padding=3)
    axes.set(xscale="log", xlabel="replaysvc's speed over Acme's, on the same server (log scale)")
    axes.set_xlim(min(1, 0.5 * min(values)), 1.8 * max(values))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}x"))
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})
