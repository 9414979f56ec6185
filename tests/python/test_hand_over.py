"""Conversations through restarts of their servers, with a folder and with a bucket."""

import contextlib
import json
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import oracle
import pytest
from drop_in_support import Twins, import_transformers, padded_batch
from replicas import Replica
from support import assert_close, cache_use, eventually, program, rows, tokens
from wire import WITH_METRICS, metrics

import attnd

USERS = 24
# The preset's shapes take minutes of two cores.
SHAPES = {"length": 200, "prompt_length": 100, "heads": 4, "kv_heads": 2, "head_size": 32}
CHAT = {"preset": "chat", "users": USERS, "fill": 0} | (
    {} if os.environ.get("ATTND_TEST_SLOW") == "1" else SHAPES | {"turn_steps": 4}
)


@contextlib.contextmanager
def two_replicas(folder):
    with Replica("--data", folder) as a, Replica("--data", folder) as b:
        yield {a.address: a, b.address: b}


def restart(replica):
    replica.server.process.terminate()
    assert replica.server.process.wait(timeout=600) == 0
    replica.server.stop()
    replica.start()


def test_python_steps_are_made_once_and_only_sigkill_loses_a_cache(tmp_path):
    inputs = tokens(100)
    expected = oracle.attention(*inputs, causal=True)[0]
    with (
        two_replicas(tmp_path) as replicas,
        attnd.Client(list(replicas), attempts=12) as client,
        ThreadPoolExecutor(1) as pool,
    ):
        cache, t = client.cache(), 0
        fork = cache.fork()
        for _ in range(2):
            restarted = pool.submit(restart, replicas[cache.info().address])
            while not restarted.done():
                assert_close(cache.attention(*rows(inputs, t, t + 1)), expected[t : t + 1])
                if (t := t + 1) == len(expected):
                    cache.truncate(t := 1)
            restarted.result()
        assert cache.length() == t
        assert fork.info().address == cache.info().address

        (victim := replicas[cache.info().address]).kill()
        with pytest.raises(attnd.NotFound):
            cache.attention(*rows(inputs, t, t + 1))
        victim.start()
        with pytest.raises(attnd.NotFound, match="killed"):
            cache.attention(*rows(inputs, t, t + 1))


def test_a_transformers_batch_goes_on_at_another_replica(tmp_path, registered, monkeypatch):
    import_transformers()
    monkeypatch.setenv("ATTND_CLIENT_ATTEMPTS", "12")
    with two_replicas(tmp_path) as replicas:
        attnd.transformers.register(",".join(replicas))
        with Twins("qwen3_next") as twins:
            batch = padded_batch((9, 9))["input_ids"]
            twins.step(batch[:, :7])
            for at, replica in enumerate(replicas.values(), 7):
                restart(replica)
                twins.step(batch[:, at : at + 1])


def open_caches(replica):
    with attnd.Client(replica.address, attempts=12) as client:
        return cache_use(client)[0]


def steps(replicas):
    key = 'requests_total{method="Steps",status="OK"}'
    return sum(metrics(replica.server).get(key, 0) for replica in replicas)


@pytest.mark.parametrize(("store", "count"), [("folder", 1), ("bucket", 3)])
def test_no_answer_is_wrong_no_step_fails_and_no_conversation_is_lost(
    store, count, tmp_path, request
):
    data, env = tmp_path / "data", {}
    if store == "bucket":
        bucket = request.getfixturevalue("seaweed").bucket()
        data, env = bucket.url, bucket.env
    flags = ["--data", data, "--hand-over-seconds=500", *WITH_METRICS]
    (workload := tmp_path / "chat.json").write_text(json.dumps({"requests": [CHAT]}))
    with contextlib.ExitStack() as stack:
        replicas = [stack.enter_context(Replica(*flags, env=env)) for _ in range(count)]
        command = [program("attnd-load"), "--address", ",".join(r.address for r in replicas)]
        command += ["--workload", workload, "--json", "--verify", "--concurrency", "4"]
        command += ["--attempts", "12", "--timeout", "120", "--warm-up", "0", "--seconds", "100000"]
        load = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
        stack.callback(load.kill)

        def all_are_talking():
            """Caches are taken up only when they are stepped."""
            assert load.poll() is None
            return sum(map(open_caches, replicas)) >= USERS

        eventually(all_are_talking, seconds=600)
        moved = 0
        for replica in replicas * (3 // count):
            before = steps(replicas)
            eventually(lambda before=before: steps(replicas) > before + 2 * USERS, seconds=600)
            moved += open_caches(replica)
            restart(replica)
            eventually(all_are_talking, seconds=600)

        load.send_signal(signal.SIGINT)
        [run] = json.load(load.stdout)["runs"]
        assert load.wait() == 0
    total = run["total"]
    print(total["succeeded"], "steps;", moved, "caches handed over")
    # A conversation that is lost fails its next step.
    assert (total["failures"], total["mismatches"]) == ([], 0)
    assert total["verified"] >= total["succeeded"] > 0
    assert moved >= USERS // 2
