"""Replicas save, replace, delete and sweep at random, while they and their store fail."""

import collections
import contextlib
import os
import random
import signal
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor

from faulty_proxy import Proxy, error
from raw_contexts import RefusedError, allowing, calling
from support import eventually

KILLS = 40 if os.environ.get("ATTND_TEST_SLOW") else 4
CALLS_FOR_A_KILL = 15
FLAGS = ["--s3-lease-seconds=2", "--s3-timeout-seconds=0.2", "--hand-over-seconds=0"]


def unreliable(proxy, dice, counts):
    def answer(request):
        fault = dice.choices(["", "drop", "lose", "cut", "503", "delay", "late"], [44, *[1] * 6])[0]
        counts[fault] += 1
        if fault in ["drop", "503"]:
            return error(503, "SlowDown") if fault == "503" else None
        if fault == "late":
            threading.Timer(dice.uniform(0, 1), proxy.forward, [request]).start()
            return None
        time.sleep(dice.uniform(0, 0.2) if fault == "delay" else 0)
        reply = proxy.forward(request)
        reply.cut = fault == "cut"
        return None if fault == "lose" else reply

    return answer


class User:
    """The only one who uses its names, so it knows what each may hold: ids, or None for nothing."""

    def __init__(self, number):
        self.dice = random.Random(number)
        self.last = {f"{number}-{name}": {None} for name in "abc"}
        # A save that failed may take effect at any later time.
        self.in_doubt = {name: set() for name in self.last}
        self.done = collections.Counter()

    def save(self, caller, cache, name, ids):
        replace = self.dice.random() < 0.7
        self.in_doubt[name].add(ids)
        try:
            caller.save(
                cache, name, model="m", tokens=ids, metadata=repr(ids).encode(), replace=replace
            )
        except RefusedError as failure:
            if not str(failure).startswith("ALREADY_EXISTS"):
                raise
            assert (self.last[name] | self.in_doubt[name]) - {None, ids}
        else:
            self.last[name] = {ids}
            self.done["saves"] += 1
        self.in_doubt[name].remove(ids)

    def delete(self, caller, name):
        self.last[name].add(None)
        with allowing("NOT_FOUND"):
            caller.delete(name)
            self.done["deletes"] += 1
        self.last[name] = {None}

    def open(self, caller, name):
        """Gives a cache and its ids, or None. It reads no page."""
        possible = self.last[name] | self.in_doubt[name]
        with allowing("NOT_FOUND"):
            opened = caller.open(name)
            (ids,) = (ids for ids in possible if repr(ids).encode() == opened.context.metadata)
            return opened.cache.id, ids
        assert None in possible, f"{name} is lost"
        return None

    def check(self, caller, name):
        if opened := self.open(caller, name):
            with closing(caller, opened[0]):
                caller.assert_holds(*opened)
            self.done["checks"] += 1

    def new_ids(self):
        return tuple(self.dice.choices(range(1000), k=self.dice.randint(20, 150)))

    def act(self, caller):
        name, other = self.dice.sample(list(self.last), 2)
        action = self.dice.choice(["save", "save", "delete", "check", "move"])
        if action == "save":
            ids = self.new_ids()
            with closing(caller, cache := caller.make(ids)):
                self.save(caller, cache, name, ids)
        elif action != "move":
            getattr(self, action)(caller, name)
        elif opened := self.open(caller, name):
            # For a while, only the open cache keeps the blobs that the new context names. A
            # server that was taken for gone may lose them, but must not then save.
            cache, more = opened[0], self.new_ids()
            with closing(caller, cache), allowing("DATA_LOSS"):
                self.delete(caller, name)
                caller.append(cache, more)
                self.save(caller, cache, other, opened[1] + more)


@contextlib.contextmanager
def closing(caller, cache):
    try:
        yield
    finally:
        with contextlib.suppress(RefusedError):
            caller.close(cache)


def orphans(bucket):
    manifests = b"".join(bucket.read(key) for key in bucket.objects("contexts/"))
    blobs = [key for key in bucket.objects("blobs/") if bytes.fromhex(key[-32:]) not in manifests]
    return blobs + bucket.uploads()


def test_nothing_acknowledged_is_lost_and_nothing_is_left_over(seaweed):
    bucket, dice, faults = seaweed.bucket(), random.Random(0), collections.Counter()
    users, stop, calls = [User(i) for i in range(3)], threading.Event(), threading.Semaphore(0)

    def work(user):
        while not stop.is_set():
            with allowing("UNAVAILABLE"):
                user.act(user.dice.choice(replicas))
                calls.release()
            time.sleep(0.01)

    with Proxy(seaweed.address) as proxy, contextlib.ExitStack() as stack:
        proxy.answer = unreliable(proxy, random.Random(1), faults)
        env = bucket.env | {"AWS_ENDPOINT_URL_S3": proxy.url}

        def start():
            return stack.enter_context(calling("--data", bucket.url, *FLAGS, env=env))

        replicas = [start() for _ in range(3)]
        with ThreadPoolExecutor(len(users)) as pool:
            working = [pool.submit(work, user) for user in users]
            try:
                for kill in range(KILLS):
                    for _ in range(CALLS_FOR_A_KILL):
                        while not calls.acquire(timeout=0.1):
                            for failed in filter(Future.done, working):
                                failed.result()
                    process = replicas[victim := dice.randrange(3)].server.process
                    if kill % 4 == 2:
                        # Until the others may have taken it for gone.
                        process.send_signal(signal.SIGSTOP)
                        time.sleep(4)
                        process.send_signal(signal.SIGCONT)
                        time.sleep(0.5)
                    process.kill()
                    replicas[victim] = start()
            finally:
                stop.set()
        for each in working:
            each.result()
        for replica in replicas:
            replica.server.process.kill()

    print(dict(faults), [dict(user.done) for user in users])
    assert len(faults) == 7
    with calling("--data", bucket.url, FLAGS[0], FLAGS[2], env=bucket.env) as caller:
        eventually(lambda: len(bucket.objects("run/")) == 1 and not orphans(bucket))
        for user in users:
            assert user.done["saves"] > 0
            for name in user.last:
                user.check(caller, name)
        for name in caller.names():
            caller.delete(name)
        eventually(lambda: len(bucket.objects()) == 1)
    assert (bucket.objects(), bucket.uploads()) == ([], [])
