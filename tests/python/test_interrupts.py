"""KeyboardInterrupt may strike anywhere in a call."""

import random
import signal
import statistics
import time

import numpy as np
import pytest
from relay import Hold
from support import eventually

import attnd

# What Python says when an interruption falls between the making of a coroutine and its start, or
# within a finalizer.
pytestmark = [
    pytest.mark.filterwarnings("ignore:coroutine .* was never awaited"),
    pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning"),
    pytest.mark.usefixtures("leaves_no_cache"),
]
ZERO = np.zeros((1, 1, 1), np.float32)


class Keyboard:
    """Interrupts a call at a random moment of the time that such calls take."""

    def __init__(self):
        self.armed, self.hits = False, 0
        self._random, self._durations = random.Random(0), [1e-3]

    def __call__(self, number, frame):
        if self.armed:
            self.armed = False
            raise KeyboardInterrupt

    def attempt(self, call, delay=None):
        """Its result, or None if it gave none."""
        result = None
        delay = delay or self._random.uniform(1e-6, 1.2 * statistics.median(self._durations[-15:]))
        try:
            self.armed = True
            signal.setitimer(signal.ITIMER_REAL, delay)
            result = call()
            self.armed = False
        except KeyboardInterrupt:
            self.hits += 1
        signal.setitimer(signal.ITIMER_REAL, 0)
        return result

    def timed(self, call):
        started = time.perf_counter()
        result = call()
        self._durations.append(time.perf_counter() - started)
        return result


@pytest.fixture
def keyboard():
    keyboard = Keyboard()
    before = signal.signal(signal.SIGALRM, keyboard)
    yield keyboard
    signal.signal(signal.SIGALRM, before)


def decode(keyboard, step, length, steps):
    """Values are 0, 2, 4 and so on, so their mean after step t is t."""
    for t in range(steps):
        value = ZERO + 2 * t

        def call(value=value):
            return step(value)

        out = keyboard.attempt(call) if t % 11 else keyboard.timed(call)
        if out is None:
            out = call()
        assert (length(), np.round(out).max()) == (t + 1, t)
    assert keyboard.hits > steps / 10


def test_a_step_that_is_sent_again_is_made_once(keyboard, cache):
    def step(v):
        return cache.attention(ZERO, ZERO, v, timeout=30)

    decode(keyboard, step, cache.length, 1100)


def test_so_is_a_step_of_many_caches(keyboard, client):
    with client.cache() as a, client.cache() as b:

        def step(v):
            return client.attention([ZERO] * 2, [ZERO] * 2, [v] * 2, caches=[a, b], timeout=30)

        decode(keyboard, step, lambda: a.length() * b.length() / max(a.length(), b.length()), 200)


def test_an_interrupted_sharded_step_appends_nothing(keyboard, client, other_client):
    with attnd.ShardedCache([client, other_client]) as cache:

        def step(v):
            return cache.attention(ZERO, ZERO, v, timeout=30)

        decode(keyboard, step, cache.length, 330)


def test_another_step_is_made_or_is_told_of_the_interrupted_one(keyboard, cache):
    for t in range(200):
        before = cache.length()
        out = keyboard.attempt(lambda t=t: cache.attention(ZERO, ZERO, ZERO + t))
        try:
            keyboard.timed(lambda: cache.append(ZERO, ZERO - 1, timeout=30))
        except attnd.Aborted:
            assert out is None
            assert cache.length() == before + 1
        else:
            assert cache.length() == before + 1 + (out is not None)


def test_other_calls_leave_no_cache_open_and_the_client_whole(keyboard, client, cache):
    x = np.zeros((1 << 12, 160), np.float32)
    cache.append(ZERO, ZERO)
    for call in cache.fork, cache.export, client.info, lambda: client.softmax(x):
        for _ in range(5):
            keyboard.timed(call)
        for _ in range(20):
            keyboard.attempt(call)
    assert cache.length(timeout=30) == 1


def test_the_server_hears_that_the_call_is_cancelled(keyboard, relay):
    relay.fail("Info", hold := Hold())
    assert keyboard.attempt(relay.client.info, delay=0.5) is None
    eventually(hold.ended.is_set)
