"""Runs clang-tidy on C++ and CUDA sources, skipping those that have passed as they now are."""

import argparse
import functools
import hashlib
import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

# Blind to inline PTX, these take different instructions for the same and writes for reads.
NOT_FOR_CUDA = "-bugprone-branch-clone,-readability-make-member-function-const"


@dataclass(frozen=True)
class Command:
    """What decides how a source is parsed, in words that GCC, nvcc and Clang all take."""

    compiler: str
    flags: list[str]


def load_commands(build: Path) -> dict[Path, Command]:
    commands = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        compiler, *words = shlex.split(entry["command"])
        flags = []
        for previous, word in zip(["", *words], words, strict=False):
            if previous == "-isystem" or word.startswith(("-D", "-I", "-isystem", "-std=")):
                flags.append(word)
        commands[Path(entry["file"]).resolve()] = Command(compiler, flags)
    return commands


def command_for(source: Path, commands: dict[Path, Command]) -> Command:
    """A source that this build leaves out borrows the command of its nearest neighbour."""

    def nearness(path: Path) -> tuple[int, int]:
        return len(os.path.commonpath([path, source])), len(commands[path].flags)

    same_language = [path for path in commands if path.suffix == source.suffix]
    return commands[max(same_language, key=nearness)]


def clang_flags(source: Path, command: Command) -> list[str]:
    if source.suffix != ".cu":
        return command.flags
    # The device side for Hopper sees the host code too, and all that is behind __CUDA_ARCH__.
    toolkit = Path(command.compiler).parent.parent
    return [
        *command.flags,
        "-xcuda",
        "--cuda-device-only",
        "--cuda-gpu-arch=sm_90a",
        "-nocudalib",
        f"--cuda-path={toolkit}/targets/x86_64-linux",
        "-Wno-unknown-cuda-version",
        # Clang cannot tell the version from conda's layout, and would assume one before 9.2.
        "-Xclang=-target-sdk-version=12.9",
        f"-isystem{ROOT}/tools/clang-cuda",
    ]


@functools.cache
def file_digest(name: str) -> str:
    path = ROOT / name
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.exists() else ""


def list_inputs(source: Path, command: Command) -> list[str]:
    """The source and all that it includes, with the clone's own files relative to it."""
    rule = subprocess.check_output([command.compiler, *command.flags, "-M", source], text=True)
    words = shlex.split(rule.replace("\\\n", " ").partition(":")[2])
    return [word.removeprefix(f"{ROOT}/") for word in words]


def fingerprint(source: Path, command: Command, inputs: list[str]) -> str:
    """Covers all that the verdict depends on, but not where the clone lies."""
    configs = [f"{folder}/.clang-tidy" for folder in source.relative_to(ROOT).parents]
    names = ["tools/tidy.py", *configs, *inputs]
    text = repr([source, command, *((name, file_digest(name)) for name in names)])
    return hashlib.sha256(text.replace(str(ROOT), "").encode()).hexdigest()


def passes(source: Path, commands: dict[Path, Command], cache: Path) -> bool:
    command = command_for(source, commands)
    # Listing the inputs takes half a second a source, so the last list is tried first, as ccache's
    # direct mode does: while none of those files has changed, neither has the list.
    listing = cache / ("+".join(source.relative_to(ROOT).parts) + ".inputs")
    inputs = listing.read_text().splitlines() if listing.exists() else []
    if (cache / fingerprint(source, command, inputs)).exists():
        return True
    inputs = list_inputs(source, command)
    listing.write_text("\n".join(inputs))
    record = cache / fingerprint(source, command, inputs)
    if record.exists():
        return True
    # Named as the build's own compiler, Clang finds that compiler's standard library.
    driver = os.environ.get("CXX", "c++")
    checks = [f"--checks={NOT_FOR_CUDA}"] if source.suffix == ".cu" else []
    done = subprocess.run(
        ["clang-tidy", "--quiet", *checks, source, "--", driver, *clang_flags(source, command)],
        capture_output=True,
        text=True,
        check=False,
    )
    if done.returncode != 0:
        print(f"FAILED {source.relative_to(ROOT)}\n{done.stdout}{done.stderr}", flush=True)
        return False
    print(f"passed {source.relative_to(ROOT)}", flush=True)
    record.touch()
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, required=True, help="a configured build folder")
    parser.add_argument("--cache", type=Path, required=True, help="where passes are remembered")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("sources", type=Path, nargs="+")
    arguments = parser.parse_args()

    arguments.cache.mkdir(parents=True, exist_ok=True)
    check = functools.partial(
        passes, commands=load_commands(arguments.build), cache=arguments.cache
    )
    with ThreadPoolExecutor(arguments.jobs) as pool:
        results = list(pool.map(check, [source.resolve() for source in arguments.sources]))
    print(f"clang-tidy: {sum(results)} of {len(results)} files pass")
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
