"""find_package(attnd), from a project outside the checkout."""

import os
import re
import shutil

import pytest
from manual import example
from programs import BUILD, ROOT, run

NO_GRPC = ["-DCMAKE_DISABLE_FIND_PACKAGE_gRPC=ON", "-DCMAKE_DISABLE_FIND_PACKAGE_Protobuf=ON"]
NO_CUDA = "-DCMAKE_DISABLE_FIND_PACKAGE_CUDAToolkit=ON"

# Asks which kernel would take a long prefill, which needs no GPU.
CUDA_PROGRAM = """
#include <iostream>
#include "kernels/cuda/kernels.h"
int main() {
  const auto kernels = attnd::cuda::MakeKernels({.capability = 90, .multiprocessors = 132});
  const attnd::InputView in = {nullptr, 4096, 8, 128, attnd::DType::kBFloat16};
  const attnd::AttentionProblem problem = {
      .q = in, .k = in, .v = in, .out = {nullptr, 4096, 8, 128, in.dtype},
      .sequences = {{.q_len = 4096, .kv_len = 4096}}};
  std::cout << kernels->Plan(problem).value().kernels[0];
}
"""


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    run("cmake", "--install", BUILD, "--component", "development", "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved")


@pytest.fixture
def configure(prefix, tmp_path):
    source = shutil.copytree(ROOT / "tests/deploy/consumer", tmp_path / "source")
    shutil.copy(ROOT / "client/examples/attention.cc", source / "client.cc")
    (source / "kernels_cuda.cc").write_text(CUDA_PROGRAM)
    command = ["cmake", "-S", source, "-B", tmp_path, "-GNinja", f"-DCMAKE_PREFIX_PATH={prefix}"]
    return lambda *options, succeeds=True: run(*command, *options, succeeds=succeeds)


def test_the_client_calls_a_server(configure, tmp_path, address):
    project = "cmake_minimum_required(VERSION 3.25)\nproject(mine LANGUAGES CXX)\n"
    project += "add_executable(my_program client.cc)\n" + example("install.md", "find_package")
    (tmp_path / "source/CMakeLists.txt").write_text(project)
    configure(NO_CUDA)
    run("cmake", "--build", tmp_path)
    printed = run(tmp_path / "my_program", env={"ATTND_ADDRESS": address})
    assert printed.startswith("1 1.5 2 10 15 from")


def test_the_client_and_the_kernels_are_the_default_components(configure):
    configure("-DUSE=client;kernels", NO_CUDA)


def test_the_kernels_need_neither_grpc_nor_cuda(configure, tmp_path):
    configure("-DASK_FOR=kernels", "-DUSE=kernels", *NO_GRPC, NO_CUDA)
    run("cmake", "--build", tmp_path)
    assert run(tmp_path / "kernels") == "1 1.5 3\n"


def test_the_cuda_kernels_link(configure, tmp_path):
    configure("-DASK_FOR=kernels_cuda", "-DUSE=kernels_cuda", *NO_GRPC)
    run("cmake", "--build", tmp_path)
    assert run(tmp_path / "kernels_cuda") == "hopper-pair"


def test_the_kernel_headers_are_whole_and_offer_one_entry_point(prefix):
    folder = prefix / "include/attnd-kernels"
    headers = list(folder.rglob("*.h"))
    text = "".join(header.read_text() for header in headers)
    assert all((folder / name).exists() for name in re.findall(r'#include "(kernels/.*)"', text))
    assert "KernelPlan" in text
    assert not re.search(r"\bTraits\(|\bSchedule\w+\(", text)


def test_an_unknown_component_is_named(configure):
    assert "no component server" in " ".join(configure("-DASK_FOR=server", succeeds=False).split())


def test_no_installed_file_points_into_the_checkout(prefix):
    files = list(prefix.glob("lib/cmake/attnd/*"))
    assert files
    for file in files:
        assert str(ROOT) not in file.read_text()
        assert os.environ["CMAKE_PREFIX_PATH"] not in file.read_text()
