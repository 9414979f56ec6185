"""attnd.transformers.Cache goes on through restarts of its servers, with no code from its user."""

import contextlib
import copy

import pytest
import torch
from drop_in_support import Twins, assert_model_close, failing, ids, import_transformers
from replicas import Replica

import attnd

import_transformers()
pytestmark = pytest.mark.usefixtures("registered")


@pytest.fixture
def replicas(request, tmp_path, monkeypatch):
    monkeypatch.setenv("ATTND_CLIENT_ATTEMPTS", "12")
    with contextlib.ExitStack() as stack:
        started = [stack.enter_context(Replica("--data", tmp_path)) for _ in range(request.param)]
        attnd.transformers.register(",".join(replica.address for replica in started))
        yield started


def restart(replicas, cache):
    """That of them which holds the cache."""
    address = cache._rows.state.caches[0].info().address
    (holder,) = (replica for replica in replicas if replica.address == address)
    assert holder.server.stop() == 0
    holder.start()


@pytest.mark.parametrize(
    ("kind", "replicas"), [("gemma2", 1), ("kimi_linear", 2)], indirect=["replicas"]
)
def test_a_batch_goes_on_wherever_a_restart_falls(kind, replicas):
    with Twins(kind) as twins:
        twins.step(ids(45, 45, 45))
        restart(replicas, twins.cache)
        twins.both("reorder_cache", torch.tensor([2, 0, 0]))
        twins.step(ids(1, 1, 1))

        first = twins.served.model.layers[0]
        with first.register_forward_hook(lambda *_: restart(replicas, twins.cache)):
            twins.step(ids(2, 2, 2))
            # This one is undone by forks that were made before the restart.
            with failing(twins.served.lm_head), pytest.raises(ZeroDivisionError):
                twins.served(ids(40, 40, 40), cache=twins.cache)
        twins.step(ids(3, 3, 3))


@pytest.mark.parametrize("replicas", [2], indirect=True)
def test_a_stack_goes_on_wherever_its_caches_do(replicas):
    with Twins("llama") as twins, contextlib.ExitStack() as closing:
        texts, held = ids(12, 12, 12), [3, 8, 5]
        expected = twins.local(texts).logits
        caches = [closing.enter_context(copy.deepcopy(twins.cache)) for _ in held]
        for text, length, cache in zip(texts, held, caches, strict=True):
            twins.served(text[None, :length], cache=cache)
        stack = attnd.transformers.Cache.stack(caches)
        for step, cache in enumerate(caches):
            restart(replicas, cache)
            place = torch.arange(3), torch.tensor(held) + step
            logits = twins.served(texts[place][:, None], cache=stack).logits
            assert_model_close(logits[:, 0], expected[place])


@pytest.mark.parametrize("replicas", [1], indirect=True)
def test_after_a_crash_the_cache_is_not_found(replicas):
    with Twins("llama") as twins:
        twins.served(ids(4), cache=twins.cache)
        replicas[0].kill()
        replicas[0].start()
        with pytest.raises(attnd.NotFound):
            twins.served(ids(1), cache=twins.cache)
        twins.cache.reset()
        twins.step(ids(4))
