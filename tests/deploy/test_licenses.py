"""The archive, and so the image, has the licence texts of all that it holds."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
from programs import BUILD, ROOT, run

sys.path.append(str(ROOT / "tools"))
from collect_licenses import Environment

LICENSES = "share/doc/attnd/licenses"
# Their licences ask nothing of a program that is merely compiled with them.
TOOLCHAIN = re.compile(r"(sysroot|kernel-headers|gcc_impl|lib(gcc|stdcxx)-devel)_linux-64")


@pytest.fixture(scope="module")
def environment():
    return Environment(Path(os.environ["CMAKE_PREFIX_PATH"]))


def compiled_in():
    """The headers and static libraries that the build says went into the programs."""
    inputs = run("ninja", "-C", BUILD, "-t", "inputs", "bin/attnd", "bin/attnd-load").splitlines()
    objects = [name for name in inputs if name.endswith(".o")]
    headers = re.findall(r"^    (.*)", run("ninja", "-C", BUILD, "-t", "deps", *objects), re.M)
    return {BUILD / name for name in {*headers, *(name for name in inputs if name.endswith(".a"))}}


def test_every_shared_library_has_its_texts(unpacked, environment):
    libraries = [path.name for path in (unpacked / "lib/attnd").iterdir()]
    for package in {environment.owner(environment.prefix / "lib" / name) for name in libraries}:
        texts = [path.read_bytes() for path in (unpacked / LICENSES / package).iterdir()]
        assert re.search(rb"(?i)copyright", b"".join(texts)), package
        assert f"\n{package} " in (unpacked / LICENSES / "README").read_text()


def test_every_static_and_header_only_library_has_its_texts(unpacked, environment):
    packages = {environment.owner(file) for file in compiled_in()} - {None}
    assert {"cli11", "libhwy", "xxhash", "cuda-cudart-static_linux-64"} <= packages
    # By content, since one library may be several packages.
    shipped = {path.read_bytes() for path in (unpacked / LICENSES).rglob("*") if path.is_file()}
    for package in packages:
        texts = {path.read_bytes() for path in environment.texts(package).values()}
        covered = TOOLCHAIN.fullmatch(package) or (texts and texts <= shipped)
        assert covered, f"add {package} to compiled_packages in cmake/InstallPrograms.cmake"


@pytest.mark.parametrize(
    ("package", "words"),
    [
        ("libstdcxx", "GCC RUNTIME LIBRARY EXCEPTION"),
        ("libstdcxx", "The GNU General Public License is a free, copyleft license"),
        ("prometheus-cpp", "CivetWeb"),
        ("libprotobuf", "utf8_range"),
    ],
)
def test_texts_that_a_package_leaves_out_are_added(unpacked, package, words):
    assert any(words in path.read_text() for path in (unpacked / LICENSES / package).iterdir())


@pytest.fixture
def collect(tmp_path):
    """Runs the tool on an environment of one package, with its package cache in tmp_path."""
    for name in "cache/info/licenses/LICENSE", "env/lib/libone.so", "env/conda-meta/one.json":
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text("the text")
    record = {"name": "one", "version": "1", "build": "0", "license": "MIT"}
    record |= {"files": ["lib/libone.so"], "extracted_package_dir": str(tmp_path / "cache")}
    (tmp_path / "env/conda-meta/one.json").write_text(json.dumps(record))
    tool = [sys.executable, ROOT / "tools/collect_licenses.py", "env"]
    return lambda command, **options: run(*tool, *command.split(), cwd=tmp_path, **options)


def test_kept_texts_outlast_the_package_cache(collect, tmp_path):
    collect("keep")
    shutil.rmtree(tmp_path / "cache")
    collect("ship out --linked env/lib/libone.so")
    assert (tmp_path / "out/one/LICENSE").read_text() == "the text"


def test_a_library_with_no_text_stops_the_packing(collect, tmp_path):
    assert "no conda package owns" in collect("ship out --linked libtwo.so", succeeds=False)
    assert "two is not installed" in collect("ship out --compiled two", succeeds=False)
    shutil.rmtree(tmp_path / "cache")
    assert "one has no licence text" in collect("ship out --compiled one", succeeds=False)
