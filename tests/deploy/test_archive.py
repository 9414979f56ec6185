"""The server's archive, as on a machine with no toolchain."""

import re
from pathlib import Path

import pytest
from manual import example
from programs import BUILD, run

GLIBC = re.compile(r"lib(c|m|dl|rt|pthread|resolv|util)\.so\.\d+|.*/ld-linux.*")
PROGRAMS = ["attnd", "attnd-load"]


def test_it_holds_the_programs_and_their_libraries(unpacked):
    files = [path.relative_to(unpacked) for path in unpacked.rglob("*") if path.is_file()]
    others = sorted(
        str(path)
        for path in files
        if path.parent != Path("lib/attnd") and not path.is_relative_to("share/doc/attnd/licenses")
    )
    assert others == [f"bin/{name}" for name in PROGRAMS]


@pytest.mark.parametrize("program", PROGRAMS)
def test_only_glibc_comes_from_the_machine(unpacked, program):
    loaded = re.findall(
        r"^\s*(\S+) => (.*?)(?: \(0x\w+\))?$", run("ldd", unpacked / "bin" / program), re.M
    )
    outside = {name for name, path in loaded if not Path(path).is_relative_to(unpacked)}
    assert "libc.so.6" in outside
    assert {name for name in outside if not GLIBC.fullmatch(name)} == set()


@pytest.mark.parametrize("program", PROGRAMS)
def test_no_folder_of_the_build_machine_is_searched(unpacked, program):
    dynamic = run("x86_64-conda-linux-gnu-readelf", "--dynamic", unpacked / "bin" / program)
    ((kind, folders),) = re.findall(r"\((RPATH|RUNPATH)\).*\[(.*)\]", dynamic)
    assert kind == "RPATH"
    assert all(folder.startswith("$ORIGIN/") for folder in folders.split(":"))


def test_nothing_needs_a_later_glibc_than_the_wheels_tag_says(unpacked):
    files = [*unpacked.glob("bin/*"), *unpacked.glob("lib/attnd/*")]
    needs = run("x86_64-conda-linux-gnu-readelf", "--version-info", "--wide", *files)
    latest = max(map(int, re.findall(r"Name: GLIBC_2\.(\d+)", needs)))
    (wheel,) = BUILD.glob("packages/attnd_server-*.whl")
    assert latest <= int(re.search(r"manylinux_2_(\d+)_", wheel.name)[1])


def test_it_fits_in_the_image(unpacked):
    # A slim Debian takes up to 80 MB of the image's 175.
    assert sum(path.stat().st_size for path in unpacked.rglob("*")) < 94e6


def test_its_server_answers_its_load_generator_correctly(unpacked, address, tmp_path):
    # As from a folder on the PATH.
    link = tmp_path / "attnd-load"
    link.symlink_to(unpacked / "bin/attnd-load")
    # It exits with an error unless it has checked replies and found them right.
    run(link, "--address", address, "--verify", "1", "--warm-up", "0", "--seconds", "1", env={})


def test_the_manuals_commands_unpack_and_run_it(tmp_path):
    (tmp_path / "build").symlink_to(BUILD)
    assert run("bash", "-ec", example("install.md", "tar -xzf"), cwd=tmp_path).startswith("attnd ")
