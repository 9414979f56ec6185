"""Loads attnd and its two baselines on loopback with attnd-load, and prints how they compare."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from machine import describe, pinned_copy_rate
from servers import serving

# For each preset, up to where the rates have levelled off.
CALLERS = {"small": (1, 8, 32, 128, 512), "encoder": (1, 8, 32, 128), "prefill": (1, 8, 32)}
SHARED = "shared memory"
# The server, and the same without batching or without its pool of streams.
VARIANTS = {"attnd": [], "batch size 1": ["--max-batch-bytes", "1"], "one slot": ["--slots", "1"]}

# attnd-load's Figures for all requests of a run.
Figures = dict[str, Any]


@dataclass
class Generator:
    program: Path
    seconds: float

    def run(self, address: str, preset: str, *flags: str, stretch: float = 1) -> list[Figures]:
        """Exits if a request fails or a checked reply is wrong, since then no rate means much."""
        times = ["--seconds", f"{stretch * self.seconds}", "--warm-up", f"{self.seconds / 3}"]
        command = [f"{self.program}", "--address", address, "--preset", preset, *times, *flags]
        done = subprocess.run([*command, "--json"], capture_output=True, text=True, check=False)
        runs = json.loads(done.stdout)["runs"] if done.returncode == 0 else []
        if not runs or any(run["total"]["failures"] for run in runs):
            sys.exit(f"{' '.join(command)}\n{done.stderr}")
        for run in runs:
            for warning in run["warnings"]:
                print(f"warning, {preset}: {warning}", file=sys.stderr)
        return [run["total"] | {"callers": run.get("concurrency")} for run in runs]

    def sweep_callers(self, address: str, preset: str, *flags: str, verify: bool) -> list[Figures]:
        """A run for each of CALLERS. The check has a run of its own, so all are timed alike."""
        if verify:
            self.run(address, preset, *flags, "--concurrency", "8", "--verify")
        callers = ",".join(map(str, CALLERS[preset]))
        return self.run(address, preset, *flags, "--concurrency", callers)


def best_rate(runs: list[Figures]) -> float:
    return max(float(run["requests_per_second"]) for run in runs)


def alternate(
    generator: Generator, loads: dict[str, tuple[str, int]], preset: str, rounds: int
) -> dict[str, list[Figures]]:
    """Each (address, callers) in turn, so that a drift in the machine's speed reaches them all."""
    runs: dict[str, list[Figures]] = {name: [] for name in loads}
    for _ in range(rounds):
        for name, (address, callers) in loads.items():
            runs[name] += generator.run(address, preset, "--concurrency", f"{callers}")
    return runs


def print_rounds(title: str, values: dict[str, list[float]], digits: int) -> None:
    print(f"\n{title}: the median, and each round")
    for name, each in values.items():
        figures = (f"{value:10.{digits}f}" for value in (statistics.median(each), *each))
        print(f"{name:14}", *figures, flush=True)


def compare_with_echo(
    generator: Generator,
    addresses: dict[str, str],
    results: dict[str, dict[str, list[Figures]]],
    rounds: int,
) -> dict[str, dict[str, list[Figures]]]:
    """Single runs differ by more than attnd does from the echo, so these are repeated."""
    races = {}
    for preset in results["attnd"]:
        loads = {}
        for name in "attnd", "echo":
            best = max(results[name][preset], key=lambda run: run["requests_per_second"])
            loads[name] = addresses[name], best["callers"]
        races[preset] = runs = alternate(generator, loads, preset, rounds)
        rates = {name: [run["requests_per_second"] for run in runs[name]] for name in runs}
        print_rounds(f"{preset}, requests/s with each server's best number of callers", rates, 1)
        shares = [ours / echo for ours, echo in zip(rates["attnd"], rates["echo"], strict=True)]
        print_rounds(f"{preset}, attnd's rate over the echo's", {"ratio": shares}, 2)
    alone = {name: (addresses[name], 1) for name in ("attnd", "echo")}
    races["one caller"] = runs = alternate(generator, alone, "small", rounds)
    medians = {name: [run["latency_ms"]["p50"] for run in runs[name]] for name in runs}
    print_rounds("small, one caller's p50 in ms", medians, 3)
    return races


def small_beside_prefill(
    generator: Generator, address: str, rates: dict[str, float]
) -> dict[str, Figures]:
    """Small requests at a twentieth of their capacity: alone, and with prefill at half of its."""
    small = (address, "small", "--rate", f"{rates['small'] / 20}")
    [idle] = generator.run(*small)
    with ThreadPoolExecutor(1) as pool:
        # Lasts longer, so that it covers the other generator's start and its whole run.
        prefill = pool.submit(
            generator.run, address, "prefill", "--rate", f"{rates['prefill'] / 2}", stretch=2
        )
        [busy] = generator.run(*small)
        prefill.result()
    return {"idle": idle, "beside prefill": busy}


def print_comparison(results: dict[str, dict[str, list[Figures]]], preset: str) -> None:
    print(
        f"\n{preset:14}{'best requests/s':>17}{'GB/s':>7}{'attnd over it':>15}"
        f"{'one caller, p50 ms':>20}"
    )
    for name, runs in results.items():
        rate, ours = best_rate(runs[preset]), best_rate(results["attnd"][preset])
        ratio = f"{ours / rate:.2f}x" if rate else "-"
        gigabytes = max(run["gigabytes_per_second"] for run in runs[preset])
        median = runs[preset][0]["latency_ms"]["p50"]
        print(f"{name:14}{rate:17.1f}{gigabytes:7.1f}{ratio:>15}{median:20.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=Path, required=True, help="the folder of attnd-load")
    parser.add_argument("--device", default="cuda:0", help="cpu or cuda:N")
    parser.add_argument("--seconds", type=float, default=2, help="of each run")
    parser.add_argument("--rounds", type=int, default=5, help="of turns with the echo")
    parser.add_argument("--presets", nargs="+", choices=CALLERS, default=list(CALLERS))
    parser.add_argument("--json", type=Path, help="where to keep every run's figures")
    flags = parser.parse_args()
    generator = Generator(flags.programs / "attnd-load", flags.seconds)
    attnd = [flags.programs / "attnd", "--listen", "127.0.0.1:0", "--device", flags.device]
    torch_server = Path(__file__).with_name("torch_server.py")
    echo = flags.programs / "echo_server"
    servers = {name: [*attnd, *extra] for name, extra in VARIANTS.items()} | {
        "echo": [echo],
        "PyTorch": [sys.executable, torch_server, "--device", flags.device],
    }

    results, mixed = {}, {}
    with tempfile.TemporaryDirectory() as folder:
        socket = f"{folder}/regions"
        servers[SHARED] = [*attnd, "--shared-memory-socket", socket]
        for name, command in servers.items():
            way = ["--shared-memory", socket] if name == SHARED else []
            with serving(*command) as server:
                results[name] = {
                    preset: generator.sweep_callers(
                        server.address, preset, *way, verify=name != "echo"
                    )
                    for preset in flags.presets
                }
    for preset in flags.presets:
        print_comparison(results, preset)
    with serving(*attnd) as ours, serving(echo) as floor:
        addresses = {"attnd": ours.address, "echo": floor.address}
        races = compare_with_echo(generator, addresses, results, flags.rounds)
        rates = {preset: best_rate(runs) for preset, runs in results["attnd"].items()}
        if rates.get("small") and rates.get("prefill"):
            mixed = small_beside_prefill(generator, ours.address, rates)
    if mixed:
        idle, busy = (figures["latency_ms"]["p99"] for figures in mixed.values())
        print(f"\np99 of small: {busy:.3f} ms beside prefill, {idle:.3f} idle, {busy / idle:.1f}x")
    device = torch.device(flags.device)
    report: dict[str, Any] = {
        "hardware": describe(device),
        "servers": results,
        "races": races,
        "mixed": mixed,
    }
    if device.type == "cuda":
        report["pinned_copy_rate"] = rate = pinned_copy_rate(device)
        print(f"a copy from pinned memory: {rate / 1e9:.1f} GB/s")
    if flags.json:
        flags.json.write_text(json.dumps(report))


if __name__ == "__main__":
    main()
