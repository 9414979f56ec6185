"""What the benchmark's charts have in common."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

# These stay apart for colour-blind readers.
BLUE, ORANGE, GREEN, RED = "#0072b2", "#e69f00", "#009e73", "#d55e00"


def save(figure: Figure, path: Path) -> None:
    """Text stays text, and the same figure gives the same file."""
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "attnd"}):
        figure.savefig(path, metadata={"Date": None})
