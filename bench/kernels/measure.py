"""Races attnd against its peers on one row, and checks what each computed."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from library import Kernels
from peers import PACKAGES, set_up_peers
from row import OURS
from timing import FULL_PACE, Contender, Pace, copy_rate, describe, product_rate, race
from workloads import make_row

# A peer that is only less exact than we promise to be still counts. One that is off by this many
# tolerances has computed something else. FP8 throughout is off by about 11 of bfloat16's.
WRONG_PEER_TOLERANCES = 20


@dataclass(frozen=True)
class Result:
    row: str
    # As in workloads.json.
    workload: dict[str, Any]
    hardware: str
    kernel: str
    # These two are by contender, attnd included.
    milliseconds: dict[str, float]
    errors: dict[str, float]
    # Why each chosen peer that takes the row has no time.
    absent: dict[str, str]
    tolerance: float
    planning_microseconds: float
    teraflops: float
    terabytes_per_second: float
    # On a GPU, our rates over a copy's and a matrix product's.
    copy_share: float | None
    product_share: float | None
    fastest_peer: str | None
    # Its time over ours.
    speedup: float | None
    remarks: dict[str, float | str]

    @property
    def passed(self) -> bool:
        return self.errors[OURS] < self.tolerance


def measure(
    workload: dict[str, Any],
    kernels: Kernels,
    chosen: Collection[str] = PACKAGES,
    pace: Pace = FULL_PACE,
) -> Result:
    device = kernels.device
    row = make_row(workload, kernels)
    launches = row.launches(kernels)
    peers, absent = set_up_peers(row, device, chosen)
    timed = race({OURS: Contender(launches), **peers}, device, pace)
    errors = {name: row.error(run.out) for name, run in timed.items()}
    for name in peers:
        if not errors[name] < WRONG_PEER_TOLERANCES * row.tolerance:
            absent[name] = f"wrong: error {errors.pop(name):.1e} against the reference"
            del timed[name]

    seconds = timed[OURS].seconds
    fastest = min(timed.keys() - {OURS}, key=lambda name: timed[name].seconds, default=None)
    rate, flop_rate = row.bytes() / seconds, row.flops() / seconds
    on_gpu = device.type == "cuda"
    return Result(
        row=workload["name"],
        workload=workload,
        hardware=describe(device),
        kernel=launches.kernel,
        milliseconds={name: run.seconds * 1e3 for name, run in timed.items()},
        errors=errors,
        absent=absent,
        tolerance=row.tolerance,
        planning_microseconds=launches.planning_seconds() * 1e6,
        teraflops=flop_rate / 1e12,
        terabytes_per_second=rate / 1e12,
        copy_share=rate / copy_rate(device) if on_gpu else None,
        product_share=flop_rate / product_rate(device) if on_gpu else None,
        fastest_peer=fastest,
        speedup=None if fastest is None else timed[fastest].seconds / seconds,
        remarks=row.remarks({name: run.out for name, run in timed.items()}),
    )
