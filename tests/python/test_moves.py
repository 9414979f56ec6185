"""How the client follows a cache, and finds a context's holder. Relays play the replicas."""

import grpc
import pytest
from relay import Relay, lose_reply, lose_request
from support import tokens

import attnd
from attnd.v1 import attnd_pb2, context_pb2

STEP = Q, K, V = tokens(3)


@pytest.fixture
def successor(server):
    with Relay(server.address) as relay:
        yield relay


def resumed(**fields):
    reply = context_pb2.ResumeCacheReply(**{"server": b"new one!"} | fields)
    return lambda forward, context: [reply.SerializeToString()]


def unknown(forward, context):
    context.abort(grpc.StatusCode.NOT_FOUND, "nobody has it [request 1]")


def step_not_found(forward, context):
    return [attnd_pb2.StepReply(code=grpc.StatusCode.NOT_FOUND.value[0]).SerializeToString()]


def test_a_step_waits_for_its_cache_to_move_and_is_made_once(relay, successor):
    with relay.client.cache() as cache, cache.fork() as fork:
        relay.fail("Steps", lose_reply)
        relay.fail(
            "ResumeCache", resumed(moving=True), lose_request, resumed(address=successor.address)
        )
        cache.append(K, V)
        assert (cache.length(), fork.info().address) == (3, successor.address)
    assert relay.methods[2:] == ["Steps", *["ResumeCache"] * 3]


def test_a_clients_other_caches_follow_to_the_same_replica(relay, successor):
    with relay.client.cache() as a, relay.client.cache() as b, relay.client.cache() as c:
        relay.fail("DescribeCache", lose_request, lose_request)
        relay.fail("ResumeCache", resumed(address=successor.address))
        successor.fail("ResumeCache", *[resumed()] * 4)
        assert a.info().address == b.info().address == successor.address
        relay.client.attention([Q] * 2, [K] * 2, [V] * 2, caches=[a, c])
        assert (c.info().address, successor.steps) == (successor.address, ["attention"])


def test_a_cache_that_nobody_has_is_lost_once_the_attempts_are_spent(relay):
    with attnd.Client(relay.address, attempts=3) as client, client.cache() as cache:
        relay.fail("ResumeCache", *[unknown] * 5)
        relay.fail("Steps", lose_request, lose_request)
        cache.append(K, V)
        relay.fail("DescribeCache", *[lose_request] * 3)
        with pytest.raises(attnd.NotFound, match="nobody has it"):
            cache.length()


def test_a_cache_is_not_taken_for_lost_while_the_store_is_silent(relay):
    with relay.client.cache() as cache:
        relay.fail("Steps", step_not_found)
        relay.fail("ResumeCache", lose_request)
        with pytest.raises(attnd.Unavailable):
            cache.append(K, V)


@pytest.mark.usefixtures("leaves_no_context")
@pytest.mark.parametrize("fault", [None, lose_request], ids=["ready", "gone"])
def test_an_open_goes_to_the_holder_if_it_can(relay, successor, cache, fault):
    cache.append(K, V)
    cache.save("held")
    redirect = context_pb2.OpenedContext(holder=successor.address).SerializeToString()
    relay.fail("OpenContext", lambda forward, context: [redirect])
    successor.fail("OpenContext", fault)
    with relay.client.open("held") as opened:
        assert opened.length() == 3
    assert [each.methods.count("OpenContext") for each in (relay, successor)] == [
        1 + bool(fault),
        1,
    ]
