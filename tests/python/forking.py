"""Programs that fork after cached steps. Each is run by name, in a process of its own.

They need only NumPy, so that they also run beside the oldest grpcio that the package allows.
"""

import asyncio
import gc
import multiprocessing
import os
import sys
import tempfile
import threading
import time

import numpy as np

import attnd

FORK = multiprocessing.get_context("fork")


def step(cache, value):
    """With equal scores, the result is the mean of the values so far."""
    zero = np.zeros((1, 1, 1), np.float32)
    return cache.attention(zero, zero, zero + value).item()


def decode(client):
    with client.cache() as cache:
        assert [step(cache, value) for value in (2, 4, 9)] == [2, 3, 5]
    assert (client.softmax(np.zeros((1 << 12, 256), np.float32)) == 1 / 256).all()


def in_child(work):
    """The child exits as gunicorn's workers do: through every `with` and exit handler."""
    if (child := os.fork()) == 0:
        work()
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0


def refused(call, words):
    try:
        call()
    except attnd.FailedPrecondition as failure:
        return words in str(failure)
    return False


def open_caches(client):
    return client.info().devices[0].caches


def clients_old_and_new():
    async def awaited():
        async with attnd.aio.Client() as client, client.cache() as cache:
            assert await cache.length() == 0

    def work():
        decode(client)
        decode(attnd.Client())
        asyncio.run(awaited())
        in_child(lambda: decode(client))

    with attnd.Client() as client, client.cache() as cache:
        for count in range(1, 4):
            assert step(cache, count) == (count + 1) / 2
            in_child(work)


def pool_of_workers():
    global task

    def task(value):
        # Dropped, and so left for the client to close.
        return step(client.cache(), value)

    task.__qualname__ = "task"
    client = attnd.Client()
    cache = client.cache()
    step(cache, 1)
    with FORK.Pool(2, maxtasksperchild=2) as pool:
        assert pool.map(task, range(8), chunksize=1) == list(range(8))
        pool.close()
        pool.join()
    assert step(cache, 3) == 2
    assert open_caches(client) == 1


def the_parents_caches():
    client = attnd.Client()
    cache, dropped, sharded = client.cache(), [client.cache()], attnd.ShardedCache([client])
    step(cache, 2), step(sharded, 2)

    def work():
        assert refused(lambda: step(cache, 100), "cache.fork()")
        assert refused(lambda: cache.truncate(0), "cache.fork()")
        assert refused(lambda: step(sharded, 100), "forked from")
        assert step(cache.fork(), 6) == 4
        dropped.clear()
        gc.collect()
        for each in cache, sharded, client:
            each.close()

    in_child(work)
    assert (step(cache, 4), step(sharded, 4), open_caches(client)) == (3, 3, 3)


def a_cache_that_the_parent_has_changed_since():
    cache, changed = attnd.Client().cache(), FORK.Event()

    def work():
        changed.wait()
        assert refused(cache.fork, "has changed the cache since")

    (child := FORK.Process(target=work)).start()
    step(cache, 1)
    changed.set()
    child.join()
    assert child.exitcode == 0


def calls_under_way_in_other_threads():
    client, done, rounds = attnd.Client(), threading.Event(), []
    # With this, a fork can hang while another thread makes the process's first channel.
    if "GRPC_ENABLE_FORK_SUPPORT" in os.environ:
        client.info()

    def keep_busy():
        while not done.is_set():
            decode(client)
        rounds.append("ended well")

    threads = [threading.Thread(target=keep_busy) for _ in range(2)]
    for thread in threads:
        thread.start()
    for _ in range(int(os.environ.get("FORKS", 8))):
        time.sleep(0.01)
        (child := FORK.Process(target=decode, args=[client])).start()
        child.join()
        assert child.exitcode == 0
    done.set()
    for thread in threads:
        thread.join()
    assert len(rounds) == 2


def a_private_server_and_its_regions():
    x = np.zeros((256, 256), np.float32)
    with tempfile.TemporaryDirectory() as folder:
        socket = f"{folder}/regions"
        flags = "--device", "cpu", "--shared-memory-socket", socket
        executable = os.environ.get("ATTND_SERVER", "attnd")
        with attnd.serve(*flags, executable=executable) as own, own.cache() as cache:
            client = attnd.Client(own.address, shared_memory=socket)
            assert (client.softmax(x) == 1 / 256).all()
            step(cache, 2)
            if (child := os.fork()) == 0:
                assert (client.softmax(x[:, :128]) == 1 / 128).all()
                client.close()
            else:
                assert os.waitpid(child, 0)[1] == 0
                assert (client.softmax(x) == 1 / 256).all()
                assert step(cache, 4) == 3
                decode(attnd.Client(own.address))
        if child == 0:
            os._exit(0)


def the_drop_ins():
    import torch
    import transformers

    torch.set_num_threads(1)
    config = transformers.GPT2Config(n_layer=1, n_head=2, n_embd=16, vocab_size=32)
    attnd.transformers.register()
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="attnd")

    @torch.no_grad()
    def logits():
        cache = attnd.transformers.Cache(config)
        for ids in [[1, 2, 3]], [[4]]:
            out = model.eval()(torch.tensor(ids), past_key_values=cache).logits
        return attnd.torch.scaled_dot_product_attention(*[out[None]] * 3)

    expected = logits()
    in_child(lambda: torch.testing.assert_close(logits(), expected, rtol=0, atol=0))
    assert torch.equal(logits(), expected)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        globals()[name]()
    print("done")
