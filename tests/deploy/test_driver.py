"""./run and the server beside mock NVIDIA drivers of several ages."""

import os
import re
import subprocess

import pytest
from programs import ROOT, run, running

NEEDED = int(re.search(r"for CUDA (\d+) or later", (ROOT / "docs/install.md").read_text())[1])
OLD = f"{NEEDED - 1}.2"
COMPLAINT = f"is for CUDA {OLD}, and attnd needs one for CUDA {NEEDED} or later"


def write_script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


def start_run(folder, banner, **variables):
    """What ./run serve prints, up to a mock micromamba that lists its packages and fails."""
    listing = "GPU 0: NVIDIA A100-SXM4-40GB (UUID: GPU-0)"
    write_script(folder / "nvidia-smi", f'[ $# = 0 ] && echo "{banner}" || echo "{listing}"')
    write_script(folder / "micromamba", 'echo "$@"; exit 1')
    usual = {"PATH": f"{folder}:{os.environ['PATH']}", "ATTND_CACHE": folder}
    printed = run(ROOT / "run", "serve", env=usual | variables, succeeds=False)
    assert "libgrpc" in printed
    return printed


@pytest.mark.parametrize(
    "labels", ["Driver Version: 535.104.05   CUDA", "KMD Version: 535.104.05   CUDA UMD"]
)
def test_run_warns_of_an_old_driver_and_fetches_no_cuda(tmp_path, labels):
    printed = start_run(tmp_path, f"| NVIDIA-SMI 535.104.05   {labels} Version: {OLD}   |")
    assert re.search(rf"warning: building for the CPU.* 535.104.05 {COMPLAINT}", printed)
    assert "cuda-nvcc" not in printed


@pytest.mark.parametrize(
    ("version", "variables"),
    [(f"{NEEDED}.0", {}), (f"{NEEDED + 1}.1", {}), ("N/A", {}), (OLD, {"ATTND_CUDA": "1"})],
)
def test_run_fetches_cuda_for_any_other_driver_or_when_told_to(tmp_path, version, variables):
    banner = f"| NVIDIA-SMI 580.65.06   Driver Version: 580.65.06   CUDA Version: {version}   |"
    printed = start_run(tmp_path, banner, **variables)
    assert "cuda-nvcc" in printed
    assert "warning" not in printed


def mock_driver(folder, version):
    """The variables that give the server a libcuda which can only tell its version."""
    source = f"int cuDriverGetVersion(int* version) {{ *version = {version}; return 0; }}"
    run(
        os.environ["CC"],
        "-shared",
        "-fPIC",
        "-xc",
        "-o",
        folder / "libcuda.so.1",
        "-",
        input=source,
    )
    return {"LD_LIBRARY_PATH": folder}


def choice_of_device(unpacked, variables):
    command = [unpacked / "bin/attnd", "--listen=127.0.0.1:0"]
    with running(
        *command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as server:
        (choice,) = (line for line in iter_until_listening(server) if "auto chose" in line)
        return choice


def iter_until_listening(server):
    while not (line := server.stdout.readline()).startswith("listening on"):
        assert line, f"attnd exited with {server.wait()}"
        yield line


def test_the_server_warns_of_an_old_driver_and_takes_the_cpu(unpacked, tmp_path):
    choice = choice_of_device(unpacked, mock_driver(tmp_path, (NEEDED - 1) * 1000 + 20))
    assert re.match(rf"W.* chose cpu because .*{COMPLAINT}", choice)


def test_a_named_gpu_with_an_old_driver_is_an_error(unpacked, tmp_path):
    variables = mock_driver(tmp_path, (NEEDED - 1) * 1000 + 20)
    command = [unpacked / "bin/attnd", "--listen=127.0.0.1:0", "--device=cuda:0"]
    assert COMPLAINT in run(*command, env=variables, succeeds=False)


def test_a_new_driver_that_does_not_work_is_a_warning_too(unpacked, tmp_path):
    choice = choice_of_device(unpacked, mock_driver(tmp_path, NEEDED * 1000))
    assert re.match("W.* chose cpu because .*cannot use GPU 0", choice)


def test_a_machine_with_no_gpu_gets_no_warning(unpacked):
    assert re.match("I.* chose cpu", choice_of_device(unpacked, {"CUDA_VISIBLE_DEVICES": ""}))
