"""Chooses a row's peers by name, and sets up those that work here."""

from collections.abc import Collection

import torch
from row import Row
from timing import Contender, Out, rehearse

# Each peer's package on PyPI. A name is a library's, or that and the variant after a hyphen.
PACKAGES = {
    "cuDNN-bhld": "torch",
    "cuDNN-blhd": "torch",
    "Efficient": "torch",
    "Flex": "torch",
    "FA2": "torch",
    "FA3": "fa3_fwd",
    "FA4": "flash-attn-4",
    "FlashMLA": "sgl_flash_mla",
    "FlashInfer-fa2": "flashinfer-python",
    "FlashInfer-fa3": "flashinfer-python",
    "FlashInfer-fp8": "flashinfer-python",
    "FlashInfer-xqa": "flashinfer-python",
    "FlashInfer-cascade-fa2": "flashinfer-python",
    "FlashInfer-cascade-fa3": "flashinfer-python",
    "FlashInfer-mla": "flashinfer-python",
    "FlashInfer-gdn": "flashinfer-python",
    "FlashInfer-kda": "flashinfer-python",
    "fla-chunk": "fla-core",
    "fla-recurrent": "fla-core",
    "attnd16": "torch",
    "PyTorch": "torch",
    "eager": "torch",
    "torch.compile": "torch",
}
# A compiler's complaint can run to pages.
LONGEST_REASON = 400


def choose_peers(names: str) -> list[str]:
    """From names with commas between them. A library's name stands for all of its variants."""
    chosen = []
    for name in names.split(","):
        wanted = name.strip().lower()
        found = [peer for peer in PACKAGES if f"{peer.lower()}-".startswith(f"{wanted}-")]
        if not found:
            raise ValueError(f"{name!r} is not a peer; choose from {', '.join(PACKAGES)}")
        chosen += found
    return chosen


def set_up_peers(
    row: Row[Out], device: torch.device, chosen: Collection[str] = PACKAGES
) -> tuple[dict[str, Contender[Out]], dict[str, str]]:
    """Of the chosen peers that take the row: those that ran, and why each other one did not."""
    ready, absent = {}, {}
    for name, set_up in row.peers().items():
        if name not in chosen:
            continue
        try:
            contender = set_up()
            rehearse(contender, device)
            ready[name] = contender
        except ModuleNotFoundError as error:
            absent[name] = f"missing: {error} (pip install {PACKAGES[name]})"
        except Exception as error:
            reason = " ".join(str(error).split())[:LONGEST_REASON]
            absent[name] = f"failed: {type(error).__name__}: {reason}"
    return ready, absent
