"""The commands of performance.md run as they are printed, but small and on the CPU."""

import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import softmax_sweep
import table
import timing
import torch
from manual import ROOT, example
from small_rows import shrink

pytestmark = pytest.mark.skipif(not (ROOT / "tools").exists(), reason="a bundle has no sources")


@pytest.fixture(autouse=True)
def clone(monkeypatch, tmp_path):
    """The commands' folder, in which they cannot overwrite the manual's charts."""
    (tmp_path / "docs").mkdir()
    (tmp_path / "bench").symlink_to(ROOT / "bench")
    (tmp_path / "build/test").mkdir(parents=True)
    (tmp_path / "build/test/bin").symlink_to(Path(os.environ["ATTND_SERVER"]).absolute().parent)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def python(monkeypatch):
    """Runs a script in this process, which has PyTorch loaded and the tests' small sizes."""

    def python(script, *arguments):
        monkeypatch.setattr(sys, "argv", [script, *arguments])
        monkeypatch.syspath_prepend(Path(script).resolve().parent)
        try:
            runpy.run_path(script, run_name="__main__")
        except SystemExit as end:
            return end.code
        return 0

    return python


@pytest.fixture
def run_each(python, monkeypatch):
    """Runs lines of ./run bench and python, with the CPU in the GPU's place."""
    measure_all = table.measure_all

    def measure_a_few(rows, *others):
        return measure_all([shrink(row) for row in rows[:: len(rows) // 3 + 1]], *others)

    monkeypatch.setattr(table, "measure_all", measure_a_few)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(timing, "CPU_PAUSE_SECONDS", 0)
    monkeypatch.setattr(timing, "CPU_ROUNDS", 1)

    def run_each(code):
        for line in code.splitlines():
            match shlex.split(line, comments=True):
                case ["./run", "bench", *arguments]:
                    assert python("bench/kernels/run.py", *arguments) == 0, line
                case ["python", *command]:
                    assert python(*command) == 0, line
                case _:
                    pytest.fail(f"cannot run {line}")

    return run_each


def test_the_rows(run_each):
    run_each(example("performance.md", "plots/rows.py"))
    first = json.loads(Path("rows.json").read_text())[0]
    assert f">{first['row']}<" in Path("docs/rows.svg").read_text()


def test_the_attention_sweep(run_each, capsys):
    run_each(example("performance.md", "plots/attention_sweep.py"))
    assert "3 shapes: 0 wrong" in capsys.readouterr().out
    assert ">keys, up to<" in Path("shapes.svg").read_text()


def test_the_softmax_sweep(run_each, monkeypatch):
    small = {"GPU": torch.device("cpu"), "LENGTHS": [33, 64], "POINT_BYTES": 1 << 10}
    for name, value in (small | {"compile_ahead": len, "copy_rate": lambda _: 1e9}).items():
        monkeypatch.setattr(softmax_sweep, name, value)
    run_each(example("performance.md", "plots/softmax_sweep.py"))
    assert ">bf16, beside PyTorch<" in Path("docs/softmax-sweep.svg").read_text()


def arguments_in_a_bundle(line):
    """Those that a bundle's ./run gives to Python."""
    shutil.copy(ROOT / "tools/bundle-run.sh", "run")
    Path("bin").symlink_to("build/test/bin")
    Path("python3").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    Path("python3").chmod(0o755)
    return subprocess.check_output(f'PATH="$PWD:$PATH" bash {line}', shell=True, text=True).split()


def test_serving(python, monkeypatch):
    measure, plot = example("performance.md", "plots/serving.py").splitlines()
    script, *arguments = arguments_in_a_bundle(measure)
    monkeypatch.syspath_prepend(Path(script).resolve().parent)
    serving = runpy.run_path(script)
    serving["CALLERS"]["small"] = (2,)

    def without_warm_up(command, run=subprocess.run, **options):
        # Or a slow first request could be the only one, and would not count.
        if "--warm-up" in command:
            command[command.index("--warm-up") + 1] = "0"
        return run(command, **options)

    monkeypatch.setattr(subprocess, "run", without_warm_up)
    briefly = ["--device=cpu", "--presets=small", "--seconds=0.1", "--rounds=1"]
    monkeypatch.setattr(sys, "argv", [script, *arguments, *briefly])
    serving["main"]()
    assert python(*shlex.split(plot)[1:]) == 0
    assert ">small: 2 callers<" in Path("docs/serving.svg").read_text()


def test_endurance():
    _, *command = shlex.split(example("performance.md", "endurance.py"), comments=True)
    briefly = ["--requests=200", "--callers=1", "idle", "refusal", "soak"]
    # Its exit status also says whether this machine was fast enough.
    done = subprocess.run([sys.executable, *command, *briefly], capture_output=True, text=True)
    assert len(re.findall(r"\d +at most \d", done.stdout)) == 2 + 5 + 1, done.stdout + done.stderr
