"""A forked process can use the client, and harms nothing of its parent's."""

import importlib.util
import sys
from pathlib import Path

import pytest
from support import Server, cache_use, run

import attnd


@pytest.fixture(scope="module")
def own_server():
    with Server() as server:
        yield server


def check(server, *programs, **environment):
    command = sys.executable, "-W", "ignore", Path(__file__).with_name("forking.py"), *programs
    done = run(*command, ATTND_ADDRESS=server.address, **environment)
    assert done.returncode == 0, done.stdout
    assert done.stdout.splitlines()[-1] == "done"
    # gRPC says so when it was in no state to be forked.
    assert "skipping fork" not in done.stdout
    with attnd.Client(server.address) as client:
        assert cache_use(client) == (0, 0)


@pytest.mark.parametrize(
    "program",
    [
        "clients_old_and_new",
        "pool_of_workers",
        "the_parents_caches",
        "a_cache_that_the_parent_has_changed_since",
        "calls_under_way_in_other_threads",
        "a_private_server_and_its_regions",
    ],
)
def test_forking_with(own_server, program):
    check(own_server, program)


def test_grpcios_own_fork_support_may_be_on(own_server):
    check(own_server, "calls_under_way_in_other_threads", GRPC_ENABLE_FORK_SUPPORT="1")


@pytest.mark.skipif(not importlib.util.find_spec("transformers"), reason="needs transformers")
def test_the_drop_ins_work_in_a_child(own_server):
    check(own_server, "the_drop_ins")
