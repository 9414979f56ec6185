"""Draws the JSON of ./run bench as an SVG file: each row's speed beside its fastest peer."""

from collections import defaultdict
from typing import Any

from charts import BLUE, ORANGE, RED, main
from matplotlib.axes import Axes
from matplotlib.figure import Figure

Result = dict[str, Any]

# The panels of each column of the chart.
COLUMNS = [
    ["Prefill", "Ragged batches, masks and windows"],
    ["From a cache", "Gated delta rule", "Softmax"],
]
TICKS = [0.5, 0.7, 1, 1.5, 2, 3]
# A longer bar is cut here, which leaves room for its label.
LONGEST_BAR, AXIS_END = 3, 7
ROW_INCHES = 0.21
# What a panel's title and axis take, in rows.
MARGIN_ROWS = 3


def panel_of(workload: dict[str, Any]) -> str:
    if workload["op"] != "attention":
        return "Softmax" if workload["op"] == "softmax" else "Gated delta rule"
    if workload.get("paged") or max(workload["q_lens"]) == 1:
        return "From a cache"
    if "mask" in workload or "window_left" in workload or len(set(workload["q_lens"])) > 1:
        return "Ragged batches, masks and windows"
    return "Prefill"


def draw_panel(axes: Axes, rows: list[Result], results: list[Result]) -> None:
    """Bars start at 1x, so that a loss points the other way. Dots are shapes near a row."""
    for place, row in enumerate(rows):
        speed = row["speedup"]
        end = min(speed, LONGEST_BAR)
        axes.barh(place, end - 1, left=1, color=BLUE if speed >= 1 else RED)
        nearby = [each["speedup"] for each in results if each["row"].startswith(row["row"] + "~")]
        axes.plot(nearby, [place] * len(nearby), ".", color=ORANGE)
        label = f"{speed:.2f}x {row['fastest_peer'].split('-')[0]}"
        axes.text(1.04 * max(1, end, *nearby), place, label, va="center", fontsize="small")
    axes.axvline(1, color="0.35", linewidth=1)
    axes.set(xscale="log", xlim=(TICKS[0], AXIS_END), ylim=(len(rows) - 0.4, -0.6))
    axes.set_xticks(TICKS, [f"{tick:g}x" for tick in TICKS])
    axes.set_yticks(range(len(rows)), [row["row"] for row in rows])
    axes.tick_params(labelsize="small", left=False)
    axes.minorticks_off()
    axes.spines[["top", "right", "left"]].set_visible(False)


def draw(*reports: list[Result]) -> Figure:
    results = [
        result
        for report in reports
        for result in report
        if result["fastest_peer"] not in (None, "attnd16")
        and result["errors"]["attnd"] < result["tolerance"]
    ]
    panels = defaultdict(list)
    for result in sorted(results, key=lambda result: -result["speedup"]):
        if "~" not in result["row"]:
            panels[panel_of(result["workload"])].append(result)
    columns = [shown for titles in COLUMNS if (shown := [t for t in titles if t in panels])]

    most_rows = max(sum(len(panels[t]) + MARGIN_ROWS for t in titles) for titles in columns)
    figure = Figure(figsize=(10, 0.6 + ROW_INCHES * most_rows), layout="constrained")
    for part, titles in zip(
        figure.subfigures(1, len(columns), squeeze=False)[0], columns, strict=True
    ):
        heights = [len(panels[title]) for title in titles]
        grid = part.subplots(len(titles), height_ratios=heights, squeeze=False)
        for axes, title in zip(grid[:, 0], titles, strict=True):
            draw_panel(axes, panels[title], results)
            axes.set_title(title, loc="left", fontsize="medium", fontweight="bold")
    figure.suptitle(f"attnd's speed beside each row's fastest peer\n{results[0]['hardware']}")
    return figure


if __name__ == "__main__":
    main(__doc__, draw, several=True)
