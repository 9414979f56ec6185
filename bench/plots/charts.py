"""What the benchmark's charts have in common."""

import argparse
import json
from collections.abc import Callable
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

# These stay apart for colour-blind readers.
BLUE, ORANGE, GREEN, RED = "#0072b2", "#e69f00", "#009e73", "#d55e00"


def main(description: str, draw: Callable[..., Figure], *, several: bool = False) -> None:
    """`draw` gets what each JSON file on the command line holds."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("json", type=Path, nargs="+" if several else 1)
    parser.add_argument("svg", type=Path)
    arguments = parser.parse_args()
    figure = draw(*(json.loads(path.read_bytes()) for path in arguments.json))
    # Text stays text, and the same figure gives the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "attnd"}):
        figure.savefig(arguments.svg, metadata={"Date": None})
