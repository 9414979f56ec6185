"""Draws the JSON of ./run bench as an SVG file: each row's speed beside its fastest peer."""

from typing import Any

from charts import BLUE, ORANGE, RED, main
from matplotlib.figure import Figure


def draw(*reports: list[dict[str, Any]]) -> Figure:
    results = [
        result
        for report in reports
        for result in report
        if result["speedup"] is not None and result["errors"]["attnd"] < result["tolerance"]
    ]
    rows = [result for result in results if "~" not in result["row"]]

    figure = Figure(figsize=(9, 1.2 + 0.28 * len(rows)), layout="constrained")
    axes = figure.subplots()
    labels = []
    for place, row in enumerate(rows):
        labels.append(f"{row['row']}, beside {row['fastest_peer'].split('-')[0]}")
        nearby = [each["speedup"] for each in results if each["row"].startswith(row["row"] + "~")]
        axes.barh(place, row["speedup"], color=BLUE if row["speedup"] >= 1 else RED)
        axes.plot(nearby, [place] * len(nearby), ".", color=ORANGE)
        axes.text(0.04, place, f"{row['speedup']:.2f}x", va="center", color="white")
    axes.set_yticks(range(len(rows)), labels)
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.axvline(1, color="0.35", linestyle="--", linewidth=1)
    axes.set_xlabel("the fastest peer's time over attnd's; dots are random shapes near the row")
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(rows[0]["hardware"])
    return figure


if __name__ == "__main__":
    main(__doc__, draw, several=True)
