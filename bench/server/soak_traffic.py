"""One caller's share of a soak: good requests, caches, malformed ones and ones that it abandons."""

import itertools
import random
import threading
from collections import Counter
from collections.abc import Callable

import grpc
import numpy as np
from raw_calls import chunked_header, connect, self_attention, start

import attnd
from attnd.v1 import attnd_pb2


class Caller:
    """Each kind of traffic returns how many requests it made, and raises on a wrong answer."""

    def __init__(
        self, address: str, client: attnd.Client, channel: grpc.Channel, seed: int
    ) -> None:
        self._address, self._client, self._channel = address, client, channel
        self._random = random.Random(seed)

    def _ones(self, max_tokens: int) -> np.ndarray:
        tokens, size = self._random.randint(1, max_tokens), self._random.choice([8, 40, 64])
        return np.ones((tokens, 2, size), np.float32)

    def attention(self) -> int:
        x = self._ones(48)
        verify = self._random.random() < 0.05
        expect(self._client.attention(x, x, x, causal=True, verify=verify), 1)
        return 1

    def softmax(self) -> int:
        x = self._ones(48)
        expect(self._client.softmax(x), 1 / x.shape[-1])
        return 1

    def gated_delta(self) -> int:
        x = self._ones(16)
        out, _ = self._client.gated_delta(x, x, x, None, None, l2norm=True, scale=1.0)
        expect(out, 1)
        return 1

    def large(self) -> int:
        x = np.ones((self._random.randint(600, 1200), 1024), np.float32)
        expect(self._client.softmax(x), 1 / 1024)
        return 1

    def cache(self) -> int:
        x = self._ones(100)
        with self._client.cache() as cache:
            cache.append(x, x)
            with cache.fork() as fork:
                for each in [cache, fork] * 5:
                    expect(each.attention(x[:1], x[:1], x[:1]), 1)
            cache.truncate(1)
        return 16

    def malformed(self) -> int:
        whole = self_attention(8, 2, 16).SerializeToString()
        message = self._random.choice(
            [
                whole[: self._random.randrange(len(whole))],
                self_attention(8, 2, 16, softcap=-1).SerializeToString(),
                self_attention(1 << 30, 1 << 15, 512, data=False).SerializeToString(),
            ]
        )
        code = start(self._channel, "Attention", [message]).code()
        if code != grpc.StatusCode.INVALID_ARGUMENT:
            raise AssertionError(f"a malformed request got {code}")
        return 1

    def cancelled(self) -> int:
        message = self_attention(self._random.randint(16, 256), 2, 32).SerializeToString()
        calls = [start(self._channel, "Attention", [message]) for _ in range(4)]
        list(calls[0])
        for call in calls:
            call.cancel()
        return len(calls)

    def vanished(self) -> int:
        """A connection that closes on a half-sent upload and an unread reply."""
        header = chunked_header(self_attention(512, 2, 64, data=False))
        half = attnd_pb2.ChunkedRequest(chunk=bytes(100_000)).SerializeToString()
        step = attnd_pb2.Call(attention=self_attention(64, 2, 64)).SerializeToString()
        closed = threading.Event()
        with connect(self._address) as channel:
            until_closed = (b"" for _ in iter(closed.wait, True))
            upload = start(channel, "Chunked", itertools.chain([header, half], until_closed))
            steps = start(channel, "Steps", [step, step])
            next(steps)
        closed.set()
        upload.cancel()
        return 3


def expect(result: np.ndarray, value: float) -> None:
    if not np.allclose(result, value, rtol=1e-4, atol=0):
        raise AssertionError(f"a result is not {value} throughout")


WEIGHTS: dict[Callable[[Caller], int], float] = {
    Caller.attention: 40,
    Caller.softmax: 15,
    Caller.gated_delta: 15,
    Caller.large: 0.1,
    Caller.cache: 2,
    Caller.malformed: 10,
    Caller.cancelled: 3,
    Caller.vanished: 0.3,
}


def send(address: str, requests: int, seed: int) -> Counter[str]:
    """At least that many. Returns how many there were of each kind."""
    sent: Counter[str] = Counter()
    rng = random.Random(-seed)
    with attnd.Client(address) as client, connect(address) as channel:
        caller = Caller(address, client, channel, seed)
        while sent.total() < requests:
            [kind] = rng.choices(list(WEIGHTS), list(WEIGHTS.values()))
            sent[kind.__name__] += kind(caller)
    return sent
