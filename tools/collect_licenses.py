"""Collects the licence texts of a conda environment's packages.

Conda leaves most of them in its package cache, which may be cleaned at any time. So `keep` copies
them into a new environment, and `ship` picks out those of the libraries that go into a package.
"""

import argparse
import json
import shutil
import sys
from pathlib import Path
from typing import Any

# The texts of code that a package has built in, but leaves out of its own.
BUILT_IN = Path(__file__).with_name("licenses")


class Environment:
    def __init__(self, prefix: Path) -> None:
        self.prefix = prefix.resolve()
        self.kept = self.prefix / "share/attnd-licenses"
        records = (json.loads(path.read_bytes()) for path in prefix.glob("conda-meta/*.json"))
        self.packages: dict[str, Any] = {record["name"]: record for record in records}
        self._owners = {
            file: name for name, record in self.packages.items() for file in record["files"]
        }

    def owner(self, file: Path) -> str | None:
        file = file.resolve()
        if not file.is_relative_to(self.prefix):
            return None
        return self._owners.get(str(file.relative_to(self.prefix)))

    def cached(self, package: str) -> Path:
        return Path(self.packages[package]["extracted_package_dir"], "info/licenses")

    def texts(self, package: str) -> dict[Path, Path]:
        """The package's own, by their names in a folder for it. Empty if they are lost."""
        if "GCC-exception" in self.packages[package].get("license", ""):
            # GCC's packages install the exception, and lack the GPL that it is an exception to.
            gpl = self.texts("ld_impl_linux-64").get(Path("COPYING3"))
            files = [self.prefix / file for file in self.packages[package]["files"]]
            exceptions = [
                file for file in files if file.is_relative_to(self.prefix / "share/licenses")
            ]
            return {Path(file.name): file for file in [gpl, *exceptions]} if gpl else {}
        # An environment that ./run did not make has kept none.
        return files_in(self.kept / package) or files_in(self.cached(package))


def files_in(folder: Path) -> dict[Path, Path]:
    return {file.relative_to(folder): file for file in folder.rglob("*") if file.is_file()}


def copy(files: dict[Path, Path], folder: Path) -> None:
    for name, file in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, folder / name)


def keep(environment: Environment) -> None:
    for package in environment.packages:
        copy(files_in(environment.cached(package)), environment.kept / package)


def ship(environment: Environment, folder: Path, linked: list[Path], compiled: list[str]) -> None:
    packages = set(compiled)
    for library in linked:
        packages.add(environment.owner(library) or sys.exit(f"no conda package owns {library}"))
    index = "These packages of conda-forge are part of attnd's programs or libraries.\n\n"
    for package in sorted(packages):
        if package not in environment.packages:
            sys.exit(f"{package} is not installed in {environment.prefix}")
        if not (texts := environment.texts(package)):
            sys.exit(
                f"{package} has no licence text. If conda's package cache has been cleaned, "
                f"delete {environment.prefix} and make it again."
            )
        copy(texts | files_in(BUILT_IN / package), folder / package)
        record = environment.packages[package]
        index += f"{package} {record['version']} ({record['build']}): {record['license']}\n"
    (folder / "README").write_text(index)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefix", type=Path)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("keep")
    shipping = commands.add_parser("ship")
    shipping.add_argument("folder", type=Path)
    shipping.add_argument("--linked", type=Path, nargs="*", default=[], help="shared libraries")
    shipping.add_argument("--compiled", nargs="*", default=[], help="packages, by name")
    arguments = parser.parse_args()
    if arguments.command == "keep":
        keep(Environment(arguments.prefix))
    else:
        ship(Environment(arguments.prefix), arguments.folder, arguments.linked, arguments.compiled)
