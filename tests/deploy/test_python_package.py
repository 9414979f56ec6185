"""The Python client, installed into environments that have nothing else."""

import re
import shutil
import sys
import tomllib
from pathlib import Path

import pytest
from manual import example
from programs import BUILD, ROOT, run, serving

PIP = [Path(sys.base_prefix) / "bin/python", "-m", "pip"]
PROJECT = tomllib.loads((ROOT / "client/python/pyproject.toml").read_text())["project"]
OLDEST = [requirement.replace(">=", "==") for requirement in PROJECT["dependencies"]]

# Steps, asyncio and the softmax's chunks each take other parts of grpcio than a small call does.
TOUR = """
import asyncio
import ml_dtypes, numpy as np
import attnd

zeros = np.zeros((3, 1, 1), ml_dtypes.bfloat16)
v = np.array([1, 2, 6], ml_dtypes.bfloat16).reshape(3, 1, 1)

async def attend():
    async with attnd.aio.Client() as client:
        return await client.attention(zeros, zeros, v, causal=True)

with attnd.serve("--device", "cpu") as client, client.cache() as cache:
    print(cache.attention(zeros, zeros, v, layer=0, causal=True).ravel().tolist())
    print(asyncio.run(attend()).ravel().tolist())
    print(np.unique(client.softmax(np.zeros((1 << 17, 256), np.float16))) * 256)
    try:
        client.attention(zeros, zeros, v, timeout=1e-9)
    except attnd.Error as error:
        print(type(error).__name__)
"""


def install(folder, *requirements):
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    run(*PIP, "--python", folder, "install", "--no-compile", *requirements)
    return folder / "bin/python"


@pytest.fixture(scope="module")
def oldest(tmp_path_factory):
    """Both wheels, with the oldest versions that the client claims to work with."""
    patterns = example("install.md", "pip install").removeprefix("pip install").split()
    wheels = [wheel for each in patterns for wheel in BUILD.glob(each.removeprefix("build/"))]
    assert len(wheels) == 2
    return install(tmp_path_factory.mktemp("oldest"), *wheels, *OLDEST)


@pytest.fixture(scope="module")
def newest(tmp_path_factory):
    """From a git URL, with the newest versions. The repository has uncommitted work too."""
    repository = tmp_path_factory.mktemp("repository")
    for folder in ("proto", "client/python"):
        shutil.copytree(ROOT / folder, repository / folder)
    shutil.copy(ROOT / ".gitignore", repository)
    git = ["git", "-C", repository, "-c", "user.name=attnd", "-c", "user.email="]
    run(*git, "init")
    run(*git, "add", ".")
    run(*git, "commit", "--no-gpg-sign", "--message", "Add the client")
    assert "_pb2" not in run(*git, "ls-files")
    url = f"git+{repository.as_uri()}#subdirectory=client/python"
    return install(tmp_path_factory.mktemp("newest"), url)


@pytest.fixture(params=["oldest", "newest"])
def python(request):
    return request.getfixturevalue(request.param)


def test_the_example_gets_an_accurate_result(python, address, tmp_path):
    example = shutil.copy(ROOT / "client/examples/attention.py", tmp_path)
    output = run(python, example, cwd=tmp_path, env={"ATTND_ADDRESS": address})
    assert 0 < float(re.search(r"float64: (\S+)", output)[1]) < 1e-5


def test_every_kind_of_call_works_with_the_server_on_the_path(python, unpacked, address, tmp_path):
    environment = {"PATH": str(unpacked / "bin"), "ATTND_ADDRESS": address}
    output = run(python, "-c", TOUR, cwd=tmp_path, env=environment)
    means = "[1.0, 1.5, 3.0]"
    assert output.splitlines()[-4:] == [means, means, "[1.]", "DeadlineExceeded"]


def test_the_two_wheels_need_nothing_on_the_path(oldest, tmp_path):
    with serving(oldest.with_name("attnd")) as addresses:
        environment = {"PATH": str(tmp_path), "ATTND_ADDRESS": addresses["listening"]}
        briefly = ["--warm-up=0", "--seconds=0.5"]
        run(oldest.with_name("attnd-load"), "--verify=1", *briefly, env=environment)
        output = run(oldest, "-c", TOUR, cwd=tmp_path, env=environment)
    assert output.splitlines()[-4] == "[1.0, 1.5, 3.0]"


def test_a_process_may_fork_after_cached_steps(python, unpacked, address, tmp_path):
    environment = {"PATH": str(unpacked / "bin"), "ATTND_ADDRESS": address}
    programs = "clients_old_and_new", "calls_under_way_in_other_threads"
    script = shutil.copy(ROOT / "tests/python/forking.py", tmp_path)
    output = run(python, script, *programs, cwd=tmp_path, env=environment)
    assert output.splitlines()[-1] == "done"


def test_a_type_checker_sees_the_client_and_its_messages(oldest, tmp_path):
    (tmp_path / "mistakes.py").write_text(
        "import attnd\n"
        "from attnd.v1.attention_pb2 import AttentionRequest\n"
        "attnd.Client(50051)\n"
        "count: bytes = AttentionRequest().causal\n"
    )
    output = run("mypy", "--python-executable", oldest, "mistakes.py", cwd=tmp_path, succeeds=False)
    errors = re.findall(r"^mistakes.py:(\d+): error: .*\[(\S+)\]$", output, re.MULTILINE)
    assert errors == [("3", "arg-type"), ("4", "assignment")]


def test_the_wheel_and_the_server_have_one_version(unpacked):
    assert run(unpacked / "bin/attnd", "--version").split() == ["attnd", PROJECT["version"]]
