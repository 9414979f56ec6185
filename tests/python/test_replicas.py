"""How both clients spread calls over replicas, and keep each cache with its own."""

import contextlib
import json

import oracle
import pytest
from replicas import NameServer, Replica
from support import assert_close, cache_use, eventually, run_load, tokens

import attnd
from attnd._transport import _address

STEP = tokens(3)
HOSTS = ["127.0.0.1", "127.0.0.2", "127.0.0.3"]


@pytest.fixture
def replicas():
    """On one port, as behind a name. Each is told apart by its limit on sequences."""
    with contextlib.ExitStack() as stack:
        started = []
        for number, host in enumerate(HOSTS, 1):
            port = started[0].port if started else 0
            flags = ["--max-sequences", str(number)]
            started.append(stack.enter_context(Replica(*flags, host=host, port=port)))
        yield started


def turns(client, count):
    return sorted(client.info(timeout=60).limits.sequences for _ in range(count))


@pytest.fixture(params=["list", "commas", "name"])
def address(request, replicas):
    if request.param == "name":
        with NameServer(HOSTS) as names:
            yield names.address(replicas[0].port)
    elif request.param == "list":
        yield [replica.address for replica in replicas]
    else:
        yield f"localhost:{replicas[0].port}, {replicas[1].address},{replicas[2].address}"


def test_calls_go_to_each_replica_in_turn_and_caches_stay_with_theirs(replicas, address):
    with attnd.Client(address, attempts=12) as client, contextlib.ExitStack() as stack:
        eventually(lambda: turns(client, 6) == [1, 1, 2, 2, 3, 3])
        caches = [stack.enter_context(client.cache()) for _ in replicas]
        assert {cache.info().address for cache in caches} == {each.address for each in replicas}
        for cache in caches:
            cache.append(*STEP[1:])
            assert_close(cache.attention(STEP[0]), oracle.attention(*STEP)[0])
            assert cache.export()["lengths"].tolist() == [3]
        stack.close()
        assert [cache_use(client) for _ in replicas] == [(0, 0)] * 3

        replicas[1].kill()
        assert set(turns(client, 6)) <= {1, 3}
        replicas[1].start()
        eventually(lambda: turns(client, 3) == [1, 2, 3])


def test_a_name_is_looked_up_again_when_its_replicas_have_moved(replicas):
    with (
        NameServer(HOSTS[:1]) as names,
        attnd.Client(names.address(replicas[0].port), attempts=1000) as client,
    ):
        assert turns(client, 2) == [1, 1]
        names.hosts = HOSTS[2:]
        replicas[0].kill()
        assert turns(client, 2) == [3, 3]


def test_the_load_generator_takes_a_name_and_keeps_caches_in_place(replicas, tmp_path):
    (workload := tmp_path / "workload.json").write_text(
        json.dumps({"requests": [{"preset": "decode", "length": 8}, {"length": 4}]})
    )
    flags = ["--workload", workload, "--concurrency", "6", "--verify"]
    with NameServer(HOSTS) as names:
        done = run_load(names.address(replicas[0].port), *flags, "--json", tmp_path / "report.json")
    assert done.returncode == 0, done.stdout
    assert json.loads((tmp_path / "report.json").read_text())["runs"][0]["total"]["failures"] == []


def test_every_kind_of_reply_tells_a_cache_that_its_server_is_draining():
    with (
        Replica("--drain-seconds", "100") as replica,
        attnd.Client(replica.address) as client,
        attnd.ShardedCache([client]) as sharded,
    ):
        described, appended, read = caches = [client.cache() for _ in range(3)]
        sharded.append(*STEP[1:])
        assert not read.attention(*STEP, return_report=True)[1].draining
        assert not any(each.draining for each in [*caches, sharded])
        replica.server.process.terminate()
        eventually(lambda: described.info() and described.draining)
        appended.append(*STEP[1:])
        sharded.attention(STEP[0])
        assert read.attention(STEP[0], return_report=True)[1].draining
        assert all(each.draining for each in [*caches, sharded])


def test_the_first_retry_avoids_every_replica_that_drains():
    with contextlib.ExitStack() as stack:
        replicas = [stack.enter_context(Replica("--drain-seconds", "100")) for _ in range(3)]
        for replica in replicas[1:]:
            direct = stack.enter_context(attnd.Client(replica.address))
            cache = direct.cache()
            replica.server.process.terminate()
            eventually(lambda cache=cache: cache.info() and cache.draining)
        with attnd.Client([each.address for each in replicas], attempts=2) as client:
            for _ in range(30):
                assert_close(client.attention(*STEP), oracle.attention(*STEP)[0])


def test_a_list_may_mix_ipv4_and_ipv6():
    assert _address.parse("[::1]:1,127.0.0.1:2").target == "ipv6:[::1]:1,[::ffff:127.0.0.1]:2"


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ([], "address is"),
        (["127.0.0.1:1", 2], "address is"),
        ("127.0.0.1:1,", "HOST:PORT"),
        ("127.0.0.1:1,127.0.0.1", "'127.0.0.1'.*HOST:PORT"),
        ("127.0.0.1:1,127.0.0.1:65536", "HOST:PORT"),
        ("127.0.0.1:1,a..b:1", "'a..b:1'.*looked up"),
    ],
)
def test_a_bad_list_is_refused(address, message):
    with pytest.raises(attnd.InvalidArgument, match=message):
        attnd.Client(address)
