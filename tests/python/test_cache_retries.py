"""A change is made once, however often it is sent."""

import asyncio
import contextlib
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import oracle
import pytest
from relay import Hold, Relay, lose_reply, lose_request, refuse_as_busy, refuse_as_full
from support import ROOT, Server, assert_close, delta_inputs, normal, qkv, rows, tokens

import attnd
from attnd.v1 import attnd_pb2

STEP = Q, K, V = tokens(3)
EXPECTED = oracle.attention(*STEP)[0]
TABLE = (ROOT / "tests/client/change_outcomes.txt").read_text().splitlines()
OUTCOMES = [" ".join(line.split()) for line in TABLE if line and not line.startswith("#")]
# What docs/caches.md lists as changing nothing.
REFUSALS = {
    "INVALID_ARGUMENT",
    "NOT_FOUND",
    "FAILED_PRECONDITION",
    "ABORTED",
    "RESOURCE_EXHAUSTED",
    "PERMISSION_DENIED",
    "UNAUTHENTICATED",
}


@pytest.fixture
def relayed(relay):
    with relay.client.cache() as cache:
        yield cache


def planned(relay, attempt):
    """The fault for one of the attempts in change_outcomes.txt."""
    kind, _, name = attempt.partition(":")

    def fault(forward, context):
        replies = forward() if kind in ("ok", "made") else []
        if kind == "ok" or name == "OK":
            return replies if kind == "ok" else []
        code = grpc.StatusCode[name]
        if kind == "refused" and relay.methods[-1] == "Steps":
            return [attnd_pb2.StepReply(code=code.value[0]).SerializeToString()]
        return context.abort(code, "no" if kind in ("lost", "made") else "no [request 1]")

    return fault


@pytest.mark.parametrize(
    ("row", "chunked"),
    [(row, False) for row in OUTCOMES]
    + [(row, True) for row in OUTCOMES if row.startswith("new") and "made:OK" not in row],
)
def test_each_row_of_the_shared_table_holds(relay, monkeypatch, row, chunked):
    stream, status, meaning, *attempts = row.split()
    if chunked:
        monkeypatch.setattr("attnd._transport._exchanges._MAX_UNARY_BYTES", 0)
    made = any(attempt.startswith(("ok", "made")) for attempt in attempts)
    assert meaning == (
        "made" if status == "OK" else "not-made" if status in REFUSALS else "unknown"
    )
    assert meaning != ("not-made" if made else "made")

    def outcome(*step):
        try:
            cache.attention(*step)
        except attnd.Error as failure:
            return failure.code.name
        return "OK"

    for then_same in True, False:
        with attnd.Client(relay.address, attempts=len(attempts) - (stream == "reused")) as client:
            cache = client.cache()
            if stream == "reused":
                assert outcome(Q) == "FAILED_PRECONDITION"
            left = relay.fail_any(*(planned(relay, attempt) for attempt in attempts))
            assert (outcome(*STEP), len(left)) == (status, 0)
            assert cache.length() == 3 * made

            unseen = made and meaning == "unknown"
            expected = "ABORTED" if unseen and not then_same else "OK"
            assert outcome(Q, K, V if then_same else -V) == expected
            assert cache.length() == (6 if meaning == "made" else 3)


def fail_a_step(relay, cache, fault):
    """The stream is a new one, so the client does not send the step again by itself."""
    relay.fail("Steps", fault)
    with pytest.raises(attnd.Unavailable, match="lost"):
        cache.attention(*STEP)


@pytest.mark.parametrize(("fault", "length"), [(lose_request, 0), (lose_reply, 3)])
def test_a_retry_appends_once(relay, relayed, fault, length):
    fail_a_step(relay, relayed, fault)
    assert relayed.length() == length
    assert_close(relayed.attention(*STEP), EXPECTED)
    assert relayed.length() == 3
    relayed.attention(*STEP)
    assert relayed.length() == 6


def test_a_step_that_differs_only_in_the_middle_is_no_retry(relay):
    q, k, v = first = qkv(96, 12, 64)
    second = [x.copy() for x in first]
    for x in second:
        x[40:56] *= -1
    relay.fail("Steps", hold := Hold())

    async def cancel_and_go_on():
        async with attnd.aio.Client(relay.address) as client, client.cache() as cache:
            task = asyncio.create_task(cache.attention(*first, causal=True))
            assert await asyncio.to_thread(hold.reached.wait, 30)
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            with pytest.raises(attnd.Aborted, match="earlier call"):
                await cache.attention(*second, causal=True)
            assert_close(await cache.attention(q), oracle.attention(q, k, v)[0])

    asyncio.run(cancel_and_go_on())


def test_a_retry_decays_once(relay, relayed):
    inputs = delta_inputs(6)
    relay.fail("Steps", lose_reply)
    with pytest.raises(attnd.Unavailable):
        relayed.gated_delta(*rows(inputs, 0, 4))
    outs = [relayed.gated_delta(*rows(inputs, *span)) for span in [(0, 4), (4, 6)]]
    assert_close(np.concatenate(outs), oracle.gated_delta(*inputs)[0])


def test_a_retried_upload_appends_once(relay, relayed):
    _, k, v = qkv(3000, 2, 64)
    relay.fail("Chunked", lose_reply)
    with pytest.raises(attnd.Unavailable):
        relayed.append(k, v)
    relayed.append(k, v)
    assert (relayed.length(), relay.methods.count("Chunked")) == (3000, 2)


def test_a_timeout_cancels_the_stream_and_the_retry_gets_the_reply(relay, relayed):
    relay.fail("Steps", hold := Hold())
    with pytest.raises(attnd.DeadlineExceeded):
        relayed.attention(*STEP, timeout=1)
    assert hold.ended.wait(30)
    assert_close(relayed.attention(*STEP), EXPECTED)
    assert relayed.length() == 3


def test_a_call_whose_time_has_passed_is_not_sent(relay, relayed):
    with pytest.raises(attnd.DeadlineExceeded):
        relayed.append(K, V, timeout=0)
    relayed.truncate(9)
    assert relay.steps == ["truncate_cache"]


@pytest.mark.parametrize("length", [300, 3000], ids=["streamed", "chunked"])
def test_timeouts_at_any_moment_never_append_twice(cache, length):
    q, k, v = normal(length, 4, 64), *qkv(length, 1, 64)[1:]
    for done in range(1, 4):
        out, timeout = None, 1e-4
        while out is None:
            with contextlib.suppress(attnd.DeadlineExceeded):
                out = cache.attention(q, k, v, causal=True, timeout=timeout)
            timeout *= 1.5
        assert cache.length() == done * length
    assert_close(out[-1:], oracle.attention(q[-1:], k, v)[0])


def test_a_cancelled_task_can_be_retried(relay):
    relay.fail("Steps", hold := Hold())

    async def cancel_and_retry():
        async with attnd.aio.Client(relay.address) as client, client.cache() as cache:
            task = asyncio.create_task(cache.attention(*STEP))
            assert await asyncio.to_thread(hold.reached.wait, 30)
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            assert await asyncio.to_thread(hold.ended.wait, 30)
            assert_close(await cache.attention(*STEP), EXPECTED)
            assert await cache.length() == 3

    asyncio.run(cancel_and_retry())


@pytest.mark.parametrize(("fault", "refusals"), [(lose_request, 3), (lose_reply, 1)])
def test_a_retry_waits_for_the_earlier_attempt_to_end(relay, relayed, fault, refusals):
    fail_a_step(relay, relayed, fault)
    relay.fail("Steps", *[refuse_as_busy] * refusals)
    assert_close(relayed.attention(*STEP), EXPECTED)
    assert relayed.length() == 3


def test_that_wait_ends_with_the_timeout(relay, relayed):
    fail_a_step(relay, relayed, lose_request)
    relay.fail("Steps", *[refuse_as_busy] * 1000)
    with pytest.raises(attnd.DeadlineExceeded):
        relayed.attention(*STEP, timeout=0.2)


def test_another_call_in_place_of_the_retry_learns_what_happened(relay, relayed):
    fail_a_step(relay, relayed, lose_reply)
    # A refusal in between settles nothing.
    relay.fail("Steps", refuse_as_full)
    with pytest.raises(attnd.ResourceExhausted):
        relayed.attention(*STEP)
    with pytest.raises(attnd.Aborted, match=r"earlier call.*did change"):
        relayed.append(K[:1], V[:1])
    assert relayed.length() == 3
    relayed.append(K[:1], V[:1])
    assert relayed.length() == 4


def test_another_call_goes_ahead_if_the_lost_one_did_nothing(relay, relayed):
    fail_a_step(relay, relayed, lose_request)
    relayed.append(K[:1], V[:1])
    assert relayed.length() == 1


def test_one_cache_in_doubt_stops_a_call_over_many_once(relay, relayed):
    fail_a_step(relay, relayed, lose_reply)
    with relay.client.cache() as other:
        pairs = [[x, x] for x in STEP]
        with pytest.raises(attnd.Aborted, match="earlier call"):
            relay.client.attention(*pairs, caches=[other, relayed])
        relay.client.attention(*pairs, caches=[other, relayed])
        assert (other.length(), relayed.length()) == (3, 6)


def test_a_change_by_someone_else_is_reported_once(relayed):
    # A second holder of the id is played by this one, made to forget its first two changes.
    opened = relayed._handle.history
    relayed.append(K, V)
    relayed.append(K, V)
    relayed._handle.history = opened
    with pytest.raises(attnd.Aborted) as raised:
        relayed.append(K, V)
    assert "earlier call" not in str(raised.value)
    relayed.append(K, V)
    assert relayed.length() == 9


def test_a_reply_too_large_to_keep_is_given_again():
    with (
        Server("--max-kept-reply-bytes", "64") as server,
        Relay(server.address) as relay,
        relay.client.cache() as cache,
    ):
        fail_a_step(relay, cache, lose_reply)
        assert_close(cache.attention(*STEP), EXPECTED)
        assert_close(cache.attention(Q), EXPECTED)
        cache.attention(*STEP)
        assert cache.length() == 6


def test_a_failed_verification_still_counts_as_a_change(relay, relayed):
    def spoil(forward, context):
        reply = attnd_pb2.StepReply.FromString(forward()[0])
        reply.result.attention.verification.passed = False
        return [reply.SerializeToString()]

    relay.fail("Steps", spoil)
    with pytest.raises(attnd.VerificationFailed):
        relayed.attention(*STEP, verify=True)
    relayed.attention(*STEP, verify=True)
    assert relayed.length() == 6


def test_a_second_change_at_once_is_refused_and_a_read_is_not(relay, relayed):
    relay.fail("Steps", hold := Hold())
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(relayed.append, K, V)
        try:
            assert hold.reached.wait(30)
            with pytest.raises(attnd.Aborted, match="under way"):
                relayed.append(K, V)
            assert_close(relayed.attention(Q), EXPECTED)
        finally:
            hold.release.set()
        first.result()
    assert relayed.length() == 3
