"""Reads workloads.json, and makes its rows."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from attention_codes import CodedRow
from attention_rows import AttentionRow
from gated_delta_rows import GatedDeltaRow
from library import Kernels
from row import Row
from softmax_rows import SoftmaxRow

ROW_TYPES: dict[str, Callable[[dict[str, Any], Kernels], Row[Any]]] = {
    "attention": AttentionRow,
    "softmax": SoftmaxRow,
    "gated_delta": GatedDeltaRow,
}


def load_rows() -> dict[str, dict[str, Any]]:
    """By name, with every length written out."""
    rows = json.loads(Path(__file__).with_name("workloads.json").read_bytes())
    return {row["name"]: _with_lists(row) for row in rows}


def make_row(row: dict[str, Any], kernels: Kernels) -> Row[Any]:
    """Random inputs on the kernels' device, and what the output is checked against."""
    row_type = CodedRow if row.get("bits") == 8 else ROW_TYPES[row["op"]]
    return row_type(_with_lists(row), kernels)


def device_of(row: dict[str, Any]) -> torch.device:
    return torch.device(row.get("device", "cuda"))


def with_dtype(row: dict[str, Any], dtype: str) -> dict[str, Any]:
    """A mask of the row's own dtype follows it, as the attention peers need."""
    if row.get("mask", {}).get("dtype") == row["dtype"]:
        row = row | {"mask": row["mask"] | {"dtype": dtype}}
    return row | {"dtype": dtype}


def _with_lists(row: dict[str, Any]) -> dict[str, Any]:
    """Lengths may be written as "1 x 512 + 3 x 1", for [512, 1, 1, 1]."""

    def expand(text: str) -> list[int]:
        terms = (term.split("x") for term in text.split("+"))
        return [int(length) for count, length in terms for _ in range(int(count))]

    names = "q_lens", "kv_lens", "lens"
    return row | {name: expand(row[name]) for name in names if isinstance(row.get(name), str)}
