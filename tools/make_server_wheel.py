"""Makes the attnd-server wheel from the server's archive.

pip puts the programs in an environment's bin/ and their libraries in its lib/attnd, as they lie in
the archive. So no Python stands between a command and its program.
"""

import argparse
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

# As sysroot_linux-64 in environment.yml. All other libraries are in the wheel.
TAG = "py3-none-manylinux_2_28_x86_64"


def make(archive: Path, folder: Path) -> None:
    top = archive.name.removesuffix(".tar.gz")
    version = top.split("-")[1]
    files = {
        "METADATA": f"Metadata-Version: 2.1\nName: attnd-server\nVersion: {version}\n"
        "Summary: The programs of attnd, a gRPC service that runs attention kernels\n",
        "WHEEL": f"Wheel-Version: 1.0\nGenerator: attnd\nRoot-Is-Purelib: false\nTag: {TAG}\n",
    }
    with tempfile.TemporaryDirectory() as root, tarfile.open(archive) as contents:
        data, info = (
            Path(root, f"attnd_server-{version}.{kind}") for kind in ("data", "dist-info")
        )
        contents.extractall(data, filter="data")
        (data / top / "bin").rename(data / "scripts")
        (data / top).rename(data / "data")
        info.mkdir()
        for name, text in files.items():
            (info / name).write_text(text)
        subprocess.run([sys.executable, "-m", "wheel", "pack", root, "-d", folder], check=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("archive", type=Path)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    make(arguments.archive, arguments.folder)
