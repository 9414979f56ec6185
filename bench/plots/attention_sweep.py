"""Draws the JSON of ./run bench attention-sweep as an SVG heat map of queries against keys."""

from bisect import bisect_left
from collections import defaultdict
from typing import Any

from charts import BLUE, RED, main
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LinearSegmentedColormap, LogNorm
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

# The longest length of each row and column of cells.
QUERIES = [1, 8, 32, 128, 512, 2048, 8192]
KEYS = [16, 64, 256, 1024, 4096, 16384, 65536, 262144]


def cells(results: list[dict[str, Any]]) -> dict[tuple[int, int], list[float]]:
    """Speeds by column and row, after a shape's longest sequence. A wrong result has speed 0."""
    found = defaultdict(list)
    for result in results:
        right = result["errors"]["attnd"] < result["tolerance"]
        if result["speedup"] is not None or not right:
            column = bisect_left(KEYS, max(result["workload"]["kv_lens"]))
            row = bisect_left(QUERIES, max(result["workload"]["q_lens"]))
            found[column, row].append(result["speedup"] if right else 0)
    return found


def draw(results: list[dict[str, Any]]) -> Figure:
    figure = Figure(figsize=(9, 6), layout="constrained")
    axes = figure.subplots()
    scale = LogNorm(0.5, 2)
    colours = LinearSegmentedColormap.from_list("speed", [RED, "0.97", BLUE])
    for (column, row), speeds in sorted(cells(results).items()):
        worst = min(speeds)
        colour = colours(scale(max(worst, 0.5)))
        axes.add_patch(Rectangle((column - 0.5, row - 0.5), 1, 1, fc=colour, ec="white"))
        label = f"{worst:.2f}x" if worst else "wrong"
        axes.text(column, row, f"{label}\nof {len(speeds)}", ha="center", va="center")
    axes.set_xticks(range(len(KEYS)), [f"{keys:,}" for keys in KEYS])
    axes.set_yticks(range(len(QUERIES)), [f"{queries:,}" for queries in QUERIES])
    axes.set(xlim=(-0.5, len(KEYS) - 0.5), ylim=(-0.5, len(QUERIES) - 0.5))
    axes.set(xlabel="keys, up to", ylabel="queries, up to")
    bar = figure.colorbar(ScalarMappable(scale, colours), ax=axes, extend="both", format="{x:g}x")
    bar.set_ticks([0.5, 0.7, 1, 1.4, 2])
    bar.minorticks_off()
    bar.set_label("the fastest peer's time over attnd's, at each cell's worst shape")
    figure.suptitle(results[0]["hardware"])
    return figure


if __name__ == "__main__":
    main(__doc__, draw)
