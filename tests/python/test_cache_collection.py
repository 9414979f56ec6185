"""A cache that nobody closes is freed all the same."""

import asyncio
import gc
import sys
import threading

import pytest
from relay import Hold, lose_request
from support import Server, cache_use, done, eventually, run, tokens

import attnd

_, K, V = tokens(600)

pytestmark = pytest.mark.usefixtures("leaves_no_cache")


def open_caches(client):
    return cache_use(client)[0]


def test_dropping_it_frees_it_but_not_its_fork(client):
    before = open_caches(client)
    cache = client.cache()
    cache.append(K, V)
    with cache.fork() as fork:
        del cache
        eventually(lambda: open_caches(client) == before + 1)
        assert fork.length() == 600


def test_its_client_may_be_dropped_with_it(server):
    attnd.Client(server.address).cache().append(K, V)


def test_an_awaited_one_needs_no_event_loop_by_then(server):
    async def fill():
        await (cache := await attnd.aio.Client(server.address).cache()).append(K, V)
        return cache

    assert not asyncio.run(fill()).draining


def test_a_sharded_one_is_freed_on_every_server(client, other_client):
    before = open_caches(other_client)
    sharded = attnd.ShardedCache([client, other_client])
    sharded.append(K, V)
    assert open_caches(other_client) == before + 1


def test_a_server_that_is_away_for_a_moment_is_asked_again(relay):
    relay.fail("CloseCache", lose_request)
    relay.client.cache()
    eventually(lambda: relay.methods.count("CloseCache") == 2)


def test_one_that_opens_after_its_caller_gave_up_is_freed(relay):
    relay.fail("OpenCache", hold := Hold())
    with pytest.raises(attnd.DeadlineExceeded):
        relay.client.cache(timeout=0.5)
    assert hold.reached.wait(30)
    hold.release.set()
    eventually(lambda: "CloseCache" in relay.methods)


@pytest.mark.parametrize("kind", [attnd.Client, attnd.aio.Client])
def test_closing_a_client_frees_its_caches_and_no_others(server, client, cache, kind):
    before = open_caches(client)
    own = kind(server.address)
    caches = [done(own.cache()) for _ in range(3)]
    done(own.close())
    assert open_caches(client) == before
    done(caches[0].close())


def test_a_program_frees_its_caches_as_it_exits_after_its_own_handlers(server, client):
    before = open_caches(client)
    program = """if True:
        import atexit, attnd
        atexit.register(lambda: print(cache.length()))
        cache = attnd.Client().cache()
    """
    done = run(sys.executable, "-c", program, ATTND_ADDRESS=server.address)
    assert (done.stdout, open_caches(client)) == ("0\n", before)


def test_closing_a_client_does_not_wait_for_a_server_that_is_gone():
    with Server() as server:
        client = attnd.Client(server.address, attempts=10**6)
        cache = client.cache()
    client.close()
    cache.close()


def test_finalizers_may_close_on_any_thread(server, client):
    """The collector runs wherever memory is allocated, which includes the threads of gRPC."""
    threads = set()

    class Owner:
        def __init__(self):
            self.client = attnd.Client(server.address)
            self.cache, self.dropped, self.cycle = client.cache(), self.client.cache(), self

        def __del__(self):
            threads.add(threading.current_thread())
            self.cache.close()
            self.client.close()

    def collect(frame, event, argument):
        if event == "call" and frame.f_globals["__name__"].startswith("grpc"):
            gc.collect(0)

    gc.disable()
    try:
        for _ in range(5):
            Owner()
            # Each thread that starts from now on collects at every call into grpcio.
            threading.setprofile(collect)
            attnd.Client(server.address).info(timeout=30)
            threading.setprofile(None)
    finally:
        gc.enable()
    assert threads - {threading.main_thread()}
    gc.collect()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_interrupt_during_collection_leaks_nothing(client):
    def interrupt(frame, event, argument):
        raise KeyboardInterrupt

    before = cache_use(client)
    cache = client.cache()
    # Raises in the next Python function that this thread calls, as Ctrl-C might.
    sys.settrace(interrupt)
    del cache
    sys.settrace(None)
    eventually(lambda: cache_use(client) == before)
