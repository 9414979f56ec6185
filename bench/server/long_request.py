"""Sends one very long causal request to a server on this machine's GPU, and measures its memory."""

import argparse
import subprocess
import sys

import ml_dtypes
import numpy as np

import attnd

Q_HEADS, KV_HEADS, HEAD_SIZE = 32, 8, 128
MIB = 1 << 20


def used_gpu_bytes() -> int:
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return sum(map(int, subprocess.check_output(query).split())) * MIB


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--address", help="default: ATTND_ADDRESS, or else the server's default")
    parser.add_argument("--tokens", type=int, default=131_072)
    arguments = parser.parse_args()

    random = np.random.default_rng(0)
    q, k, v = (
        random.standard_normal((arguments.tokens, heads, HEAD_SIZE), np.float32).astype(
            ml_dtypes.bfloat16
        )
        for heads in (Q_HEADS, KV_HEADS, KV_HEADS)
    )
    with attnd.Client(arguments.address) as client:
        before = used_gpu_bytes()
        out, report = client.attention(q, k, v, causal=True, verify=True, return_report=True)
        growth = used_gpu_bytes() - before

    tensors = q.nbytes + k.nbytes + v.nbytes + out.nbytes
    print(f"{report.kernel} on {report.device}: {report.compute_seconds * 1e3:.0f} ms of compute")
    print(report.verification)
    print(f"inputs and output        {tensors / MIB:8.1f} MiB")
    print(f"of the server's arena    {report.device_bytes / MIB:8.1f} MiB")
    print(f"new outside the arena    {growth / MIB:8.1f} MiB")
    print(f"over inputs and output   {(report.device_bytes + growth) / tensors - 1:8.2%}")
    return 0 if report.verification is not None and report.verification.passed else 1


if __name__ == "__main__":
    sys.exit(main())
