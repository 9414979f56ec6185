"""Draws the JSON of ./run bench softmax-sweep as an SVG file."""

from typing import Any

from charts import BLUE, GREEN, ORANGE, RED, main
from matplotlib.axes import Axes
from matplotlib.figure import Figure

# Colour and line style.
BESIDE_PEERS = {
    "attnd": (BLUE, "-"),
    "torch.compile": (ORANGE, "-"),
    "eager": (GREEN, "-"),
}
BESIDE_LIMITS = {
    "attnd": (BLUE, "-"),
    "attnd, 48 KB": (BLUE, ":"),
    "attnd, no clusters": (RED, "-"),
    "attnd, 48 KB, no clusters": (RED, ":"),
}


def draw_panel(
    axes: Axes, points: list[dict[str, Any]], styles: dict[str, tuple[str, str]], copy: float
) -> None:
    axes.axhline(copy, color="0.35", linestyle="--", linewidth=1, label="copy")
    for name, (colour, style) in styles.items():
        rates = {
            point["shape"][1]: point["terabytes_per_second"][name]
            for point in points
            if name in point["terabytes_per_second"] and name not in point["wrong"]
        }
        if rates:
            lengths = sorted(rates)
            values = [rates[length] for length in lengths]
            axes.plot(lengths, values, style, color=colour, marker=".", label=name)
    axes.set_xscale("log", base=2)
    axes.set_ylim(0, 1.1 * copy)
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.grid(color="0.92")
    axes.spines[["top", "right"]].set_visible(False)


def draw(sweep: dict[str, Any]) -> Figure:
    dtypes = list(dict.fromkeys(point["dtype"] for point in sweep["points"]))

    figure = Figure(figsize=(5.5 * len(dtypes), 7.5), layout="constrained")
    panels = {"beside PyTorch": BESIDE_PEERS, "by shared memory and clusters": BESIDE_LIMITS}
    grid = figure.subplots(len(panels), len(dtypes), sharey=True, squeeze=False)
    for row, (title, styles) in zip(grid, panels.items(), strict=True):
        for axes, dtype in zip(row, dtypes, strict=True):
            points = [point for point in sweep["points"] if point["dtype"] == dtype]
            draw_panel(axes, points, styles, sweep["copy_terabytes_per_second"])
            axes.set_title(f"{dtype}, {title}")
        row[0].legend(loc="lower center", ncols=2, frameon=False)
    figure.suptitle(f"Softmax on {sweep['hardware']}")
    figure.supxlabel("row length")
    figure.supylabel("TB/s, read plus written")
    return figure


if __name__ == "__main__":
    main(__doc__, draw)
