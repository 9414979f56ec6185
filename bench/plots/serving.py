"""Draws the JSON of ./run serving as an SVG file: latency against throughput, for each server."""

from typing import Any

from charts import BLUE, GREEN, ORANGE, RED, main
from matplotlib.figure import Figure

STYLES = {
    "attnd": (BLUE, "o-"),
    "batch size 1": (BLUE, "s--"),
    "one slot": (BLUE, "^:"),
    "shared memory": (GREEN, "o-"),
    "echo": (ORANGE, "o-"),
    "PyTorch": (RED, "o-"),
}


def draw(report: dict[str, Any]) -> Figure:
    presets = list(report["servers"]["attnd"])

    figure = Figure(figsize=(3.6 * len(presets), 4.2), layout="constrained")
    panels = figure.subplots(1, len(presets), squeeze=False)[0]
    for axes, preset in zip(panels, presets, strict=True):
        for name, (color, style) in STYLES.items():
            runs = report["servers"][name][preset]
            rates = [run["requests_per_second"] for run in runs]
            medians = [run["latency_ms"]["p50"] for run in runs]
            axes.plot(rates, medians, style, color=color, markersize=4, label=name)
        callers = ", ".join(str(run["callers"]) for run in runs)
        axes.set_title(f"{preset}: {callers} callers")
        axes.set(xlabel="requests a second", yscale="log", xlim=(0, None))
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("median latency, ms")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=6)
    figure.suptitle(f"On loopback. {report['hardware']}")
    return figure


if __name__ == "__main__":
    main(__doc__, draw)
