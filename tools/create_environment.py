"""Creates a conda environment with py-rattler, for machines that have no conda of any kind."""

import argparse
import asyncio
import os
from pathlib import Path

import rattler


async def create(cache: Path, prefix: Path, specs: list[str]) -> None:
    records = await rattler.solve(
        ["conda-forge"],
        specs,
        gateway=rattler.Gateway(cache_dir=cache / "repodata"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(records, prefix, cache_dir=cache / "rattler")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cache", type=Path)
    parser.add_argument("prefix", type=Path)
    parser.add_argument("specs", nargs="+")
    arguments = parser.parse_args()
    asyncio.run(create(arguments.cache, arguments.prefix, arguments.specs))
    # rattler's threads cannot be stopped, and often crash an interpreter that is shutting down.
    os._exit(0)
