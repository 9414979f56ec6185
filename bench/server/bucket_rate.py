"""Times opening a context from a bucket, beside rclone's reading of the same objects.

The store is named by AWS_ENDPOINT_URL_S3, AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.
"""

import argparse
import collections
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from contexts import Caller, report
from raw_calls import zeros
from servers import MB, serving

from attnd.v1 import attnd_pb2, context_pb2

HEADS, HEAD_SIZE, LAYER_TOKENS = 8, 128, 4096
LAYER_BYTES = 2 * LAYER_TOKENS * HEADS * HEAD_SIZE * 2
OURS = "attnd, as soon as it is ready"


@contextlib.contextmanager
def calling(arguments: argparse.Namespace, place: str) -> Iterator[Caller]:
    flags = ["--listen=127.0.0.1:0", f"--device={arguments.device}", f"--data=s3://{place}"]
    with serving(arguments.server, *flags, "--hand-over-seconds=0", *arguments.flags) as server:
        caller = Caller(server.address)
        with caller.channel:
            yield caller


def seconds(work: Callable[..., object], *arguments: object) -> float:
    began = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - began


def rclone(program: str, *arguments: str) -> None:
    settings = {
        "RCLONE_CONFIG": "",
        "RCLONE_S3_PROVIDER": "Other",
        "RCLONE_S3_ENDPOINT": os.environ["AWS_ENDPOINT_URL_S3"],
        "RCLONE_S3_REGION": os.environ.get("AWS_REGION", "us-east-1"),
        "RCLONE_S3_ACCESS_KEY_ID": os.environ["AWS_ACCESS_KEY_ID"],
        "RCLONE_S3_SECRET_ACCESS_KEY": os.environ["AWS_SECRET_ACCESS_KEY"],
    }
    subprocess.run([program, *arguments], env=settings, stdout=subprocess.DEVNULL, check=True)


def load(caller: Caller, layers: int) -> None:
    cache = caller.open("OpenContext", context_pb2.OpenContextRequest(name="large")).cache.id
    caller.touch(cache, layers, HEADS, HEAD_SIZE)


def measure(arguments: argparse.Namespace, place: str) -> bool:
    layers = arguments.mib * 2**20 // LAYER_BYTES
    size = layers * LAYER_BYTES
    rows = zeros(LAYER_TOKENS, HEADS, HEAD_SIZE)
    # Finite, and little that a store could compress away.
    bits = np.random.default_rng(0).integers(0, 1 << 16, len(rows.data) // 2, "u2")
    rows.data = (bits & 0xBFFF).tobytes()
    with calling(arguments, place) as caller:
        saving = seconds(caller.save, caller.cache(layers, rows), "large")
    report(f"{arguments.mib} MiB: save", f"{size / saving / MB:.0f} MB/s")

    blobs = f":s3:{place}/blobs"
    peers = {
        "rclone cat --discard": ["cat", "--discard", blobs],
        "rclone hashsum, 8 at once": ["hashsum", "crc32", "--download", "--transfers=8", blobs],
    }
    times: dict[str, list[float]] = collections.defaultdict(list)
    for _ in range(arguments.repeats):
        for name, command in peers.items():
            times[name].append(seconds(rclone, arguments.rclone, *command))
        with tempfile.TemporaryDirectory(dir="/dev/shm") as memory:
            keeping = seconds(rclone, arguments.rclone, "copy", "--transfers=8", blobs, memory)
            times["rclone copy, into new memory"].append(keeping)
            # Until the files go, the server cannot be given memory that they have just used.
            began = time.perf_counter()
            with calling(arguments, place) as caller:
                times[OURS].append(seconds(load, caller, layers))
                times["attnd, counting its start too"].append(time.perf_counter() - began)
                info = attnd_pb2.InfoReply.FromString(caller.send("Info", b""))
        if info.devices[0].cache_bytes_used < size:
            sys.exit("the context is not all on the device; is --cache-memory too small?")
    rates = {name: size / statistics.median(each) / MB for name, each in times.items()}
    ratios = {name: rate / max(rates[peer] for peer in peers) for name, rate in rates.items()}
    for name, ratio in ratios.items():
        target = ("0.7 or more", ratio >= 0.7) if name == OURS else ()
        report(f"  {name}", f"{rates[name]:.0f} MB/s = {ratio:.2f}", *target)
    return bool(ratios[OURS] >= 0.7)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("server", type=Path, help="the attnd program")
    parser.add_argument("rclone", help="the path of rclone")
    parser.add_argument("bucket", help="in which it makes a prefix, and removes it")
    parser.add_argument("flags", nargs="*", help="more flags for attnd, after --")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--mib", type=int, default=1024)
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    if not os.environ.get("AWS_ENDPOINT_URL_S3"):
        parser.error("set AWS_ENDPOINT_URL_S3")
    place = f"{arguments.bucket}/bench-{uuid.uuid4().hex}"
    try:
        return 0 if measure(arguments, place) else 1
    finally:
        rclone(arguments.rclone, "delete", f":s3:{place}")


if __name__ == "__main__":
    sys.exit(main())
