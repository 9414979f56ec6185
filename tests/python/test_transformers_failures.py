"""A forward pass is whole or absent, wherever it fails."""

import copy
import random
import signal
import sys
import threading
import time
from unittest import mock

import pytest
import torch
from drop_in_support import (
    Twins,
    assert_model_close,
    assert_same_generation,
    failing,
    generate,
    ids,
    import_transformers,
    padded_batch,
)
from relay import Hold, lose_reply, lose_request
from support import NO_SPILL, Server, cache_use, eventually, normal

import attnd

import_transformers()
pytestmark = pytest.mark.usefixtures("leaves_no_cache", "registered")
KINDS = ["llama", "gemma2", "qwen3_next"]


def fails(twins, tokens, failure):
    length = twins.cache.get_seq_length()
    with pytest.raises(failure):
        twins.served(tokens, cache=twins.cache)
    assert twins.cache.get_seq_length() == length


def test_a_step_is_repeated_after_an_mlp_fails():
    with Twins("llama", num_hidden_layers=4) as twins:
        twins.step(ids(12))
        with failing(twins.served.model.layers[1].mlp):
            fails(twins, ids(4), ZeroDivisionError)
        assert [layer.length for layer in twins.held().values()] == [12] * 4
        twins.step(ids(4))


# 40 tokens are more than a sliding layer can take back without a fork.
@pytest.mark.parametrize("failure", [ZeroDivisionError, KeyboardInterrupt])
@pytest.mark.parametrize("kind", [*KINDS, "mamba"])
def test_any_module_may_fail_in_any_pass(kind, failure):
    with Twins(kind) as twins:
        layers = twins.served.base_model.layers
        for length in (45, 1, 40, 3):
            for module in (layers[0], layers[-1], twins.served.lm_head):
                # Other tokens than those that follow, so that one left behind shows.
                with failing(module, failure):
                    fails(twins, ids(length, length).flip(0), failure)
            twins.step(ids(length, length))


def test_a_first_pass_that_fails_fixes_no_batch_size(client):
    before = cache_use(client)
    with Twins("qwen3_next") as twins:
        with failing(twins.served.lm_head):
            fails(twins, ids(4, 4), ZeroDivisionError)
        assert cache_use(client) == before
        twins.step(ids(4))


def test_states_that_a_model_keeps_in_its_modules_go_back_too():
    with Twins("recurrent_gemma", block_types=["attention", "recurrent"], lru_width=32) as twins:
        twins.step(ids(6))
        with failing(twins.served.lm_head):
            fails(twins, ids(1) + 1, ZeroDivisionError)
        twins.step(ids(1))


@pytest.mark.parametrize("kind", KINDS)
def test_a_conversation_goes_on_when_a_full_pool_has_room_again(kind):
    with (
        Server("--cache-memory", "1MiB", *NO_SPILL) as server,
        attnd.Client(server.address) as other,
    ):
        attnd.transformers.register(server.address)
        with Twins(kind) as twins, other.cache() as hog:
            twins.step(ids(60))
            with other.cache() as room:
                # One page of the model's, so that its first layer can grow and the next cannot.
                page = normal(64, 2, 16)
                room.append(page, page)
                with pytest.raises(attnd.ResourceExhausted):  # noqa: PT012
                    while True:
                        hog.append(page, page)
            fails(twins, ids(10), attnd.ResourceExhausted)
            hog.close()
            twins.step(ids(10))
            twins.step(ids(1))


@pytest.mark.parametrize("fault", [lose_request, lose_reply])
@pytest.mark.parametrize("kind", KINDS)
def test_a_step_whose_outcome_is_unknown_is_taken_back(kind, fault, relay):
    attnd.transformers.register(relay.address)
    with Twins(kind) as twins:
        twins.step(ids(45, 45))
        for length in (1, 40):
            relay.fail("Steps", None, fault)
            # The client sends a step whose stream breaks once more, by itself.
            relay.fail("Attention", fault)
            fails(twins, ids(length, length).flip(0), attnd.Unavailable)
            twins.step(ids(length, length))


def test_going_back_may_itself_fail(relay, monkeypatch):
    monkeypatch.setenv("ATTND_CLIENT_TIMEOUT", "1")
    attnd.transformers.register(relay.address)
    with Twins("llama") as twins:
        twins.step(ids(6, 6))
        relay.fail("Steps", None, hold := Hold())
        fails(twins, ids(2, 2).flip(0), attnd.DeadlineExceeded)
        hold.release.set()
        relay.fail("Steps", None, None, lose_reply)
        relay.fail("TruncateCache", lose_reply)
        fails(twins, ids(2, 2), attnd.Unavailable)
        twins.step(ids(2, 2))


def test_a_second_interrupt_does_not_spoil_the_way_back():
    undo = "attnd.transformers._transaction.Transaction.undo"
    with Twins("qwen3_next") as twins:
        twins.step(ids(6))
        with (
            failing(twins.served.lm_head, KeyboardInterrupt),
            mock.patch(undo, side_effect=KeyboardInterrupt),
            pytest.raises(KeyboardInterrupt),
        ):
            twins.served(ids(2) + 1, cache=twins.cache)
        twins.step(ids(2))


# Python reports an interrupt that falls before a coroutine's start, or within a finalizer.
@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("kind", ["gemma2", "qwen3_next"])
def test_interrupts_at_random_moments(kind):
    armed, undone, moments = False, 0, random.Random(0)

    def interrupt(*arguments):
        if armed:
            raise KeyboardInterrupt

    before = signal.signal(signal.SIGALRM, interrupt)
    with Twins(kind) as twins:
        twins.step(ids(40, 40))
        for token in torch.randint(1, 96, (60, 2, 1)):
            started = time.perf_counter()
            twins.step(token)
            seconds, length = time.perf_counter() - started, twins.cache.get_seq_length()
            try:
                armed = True
                signal.setitimer(signal.ITIMER_REAL, moments.uniform(1e-6, 0.7 * seconds))
                twins.served(token.flip(0), cache=twins.cache)
                armed = False
            except KeyboardInterrupt:
                armed = False
            signal.setitimer(signal.ITIMER_REAL, 0)
            if twins.cache.get_seq_length() == length:
                undone += 1
            else:
                twins.local(token.flip(0), cache=twins.usual)
        twins.step(ids(1, 1))
    signal.signal(signal.SIGALRM, before)
    assert undone


class Interrupter:
    """Raises KeyboardInterrupt once a call, at a line of the plug-in that has not had one yet."""

    def __init__(self):
        self.seen = set()

    def strikes(self, call):
        sys.settrace(self._trace)
        try:
            call()
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(None)
        return False

    def _trace(self, frame, event, argument):
        if not frame.f_globals.get("__name__", "").startswith("attnd.transformers"):
            return None
        if event == "line" and (place := (frame.f_code, frame.f_lineno)) not in self.seen:
            self.seen.add(place)
            raise KeyboardInterrupt
        return self._trace


@pytest.mark.parametrize("kind", ["gemma2", "qwen3_next"])
def test_an_interrupt_at_each_line_of_a_pass(kind):
    interrupter = Interrupter()
    with Twins(kind) as twins:
        twins.step(ids(40))
        while interrupter.strikes(lambda: twins.served(ids(34).flip(1), cache=twins.cache)):
            assert twins.cache.get_seq_length() == 40
        twins.local(ids(34).flip(1), cache=twins.usual)
        twins.step(ids(2))
    assert len(interrupter.seen) > 100


def test_generate_goes_on_from_its_last_whole_pass_and_refuses_to_repeat_it():
    with Twins("gemma2") as twins:
        batch = padded_batch((12, 12))
        expected = generate(twins.local, batch)
        with failing(twins.served.lm_head, after=3), pytest.raises(ZeroDivisionError):
            generate(twins.served, batch, cache=twins.cache)
        with pytest.raises(attnd.FailedPrecondition, match=r"holds 14 tokens.*crop\(-3\)"):
            generate(twins.served, batch, cache=twins.cache)
        with copy.deepcopy(twins.cache) as fork:
            rest = generate(twins.served, {"inputs": expected.sequences[:, :15]}, 3, cache=fork)
        assert_model_close(torch.stack(rest.logits), torch.stack(expected.logits[3:]))
        twins.cache.crop(-3)
        assert_same_generation(generate(twins.served, batch, cache=twins.cache), expected)


def test_generate_does_not_add_the_whole_text_at_every_step():
    # Many fine-tuned models are saved so.
    with Twins("llama", use_cache=False) as twins:
        with pytest.raises(attnd.InvalidArgument, match=r"LlamaForCausalLM .* use_cache=True"):
            generate(twins.served, padded_batch(), cache=twins.cache)
        result = generate(twins.served, padded_batch(), cache=twins.cache, use_cache=True)
        assert_same_generation(result, generate(twins.local, padded_batch()))


@pytest.mark.parametrize("kind", ["gemma2", "llama4_text"])
def test_generate_does_not_start_from_a_token_that_sees_only_padding(kind):
    with Twins(kind) as twins:
        with pytest.raises(attnd.InvalidArgument, match=f"{kind}.* use padding on the left"):
            generate(twins.served, padded_batch((12, 7), "right"))
        # Here the first chunk of a row is all padding.
        batch, options = padded_batch((12, 3)), {"prefill_chunk_size": 6}
        result = generate(twins.served, batch, cache=twins.cache, **options)
        assert_same_generation(result, generate(twins.local, batch, **options))


def test_recurrent_gemma_goes_on_only_by_single_tokens():
    with Twins("recurrent_gemma", block_types=["attention", "recurrent"], lru_width=32) as twins:
        tokens = ids(9)
        whole = twins.local(tokens).logits
        twins.step(tokens[:, :6])
        fails(twins, tokens[:, 6:], attnd.InvalidArgument)
        twins.step(tokens[:, 6:7])
        # Once Transformers gets this right, the refusal can go.
        rest = twins.local(tokens[:, 7:], cache=twins.usual).logits
        assert (rest - whole[:, 7:]).norm() > 1e-3 * rest.norm()


def test_a_cache_that_the_server_has_lost_says_so_until_it_is_reset():
    with Twins("llama") as twins:
        twins.served(ids(4), cache=twins.cache)
        twins.cache._rows.state.caches[0].close()
        for _ in range(2):
            fails(twins, ids(1), attnd.NotFound)
        twins.cache.reset()
        twins.step(ids(4))


def test_forward_may_be_called_directly():
    with Twins("llama") as twins:
        twins.step(ids(6))
        with failing(twins.served.lm_head), pytest.raises(ZeroDivisionError):
            twins.served.forward(ids(2) + 1, cache=twins.cache)
        twins.step(ids(2))


@pytest.mark.parametrize("then_by_hand", [False, True])
def test_layers_that_are_run_by_hand_cannot_go_back_and_say_so(then_by_hand):
    def by_hand(tokens, count):
        hidden, start = decoder.embed_tokens(tokens), twins.cache.get_seq_length()
        angles = decoder.rotary_emb(hidden, start + torch.arange(tokens.shape[1])[None])
        for layer in decoder.layers[:count]:
            hidden = layer(hidden, position_embeddings=angles, cache=twins.cache)
        return decoder.norm(hidden)

    with Twins("llama", num_hidden_layers=4) as twins:
        decoder = twins.served.model
        assert_model_close(by_hand(ids(12), 4), twins.local.model(ids(12)).last_hidden_state)
        by_hand(ids(4), 2)
        with pytest.raises(attnd.FailedPrecondition, match=r"layer 2 is at 16.*reset\(\)"):
            by_hand(ids(4), 4) if then_by_hand else decoder(ids(4), cache=twins.cache)


def test_a_second_thread_is_refused_and_harms_nothing():
    with Twins("llama") as twins:
        twins.step(ids(4))
        refusals = []

        def intrude():
            with pytest.raises(attnd.Aborted, match="another thread") as refusal:
                twins.served(ids(1), cache=twins.cache)
            refusals.append(refusal)

        def hook(*arguments):
            thread = threading.Thread(target=intrude)
            thread.start()
            thread.join()

        with twins.served.model.layers[0].register_forward_hook(hook):
            twins.step(ids(2))
        assert refusals
        twins.step(ids(1))


@pytest.mark.parametrize(("kind", "forks"), [("llama", 0), ("gemma2", 0), ("qwen3_next", 2)])
def test_only_states_on_the_server_cost_a_decode_step_a_fork(kind, forks, relay, client):
    attnd.transformers.register(relay.address)
    before = cache_use(client)[0]
    with Twins(kind) as twins:
        twins.step(ids(45, 45))
        relay.steps.clear()
        relay.methods.clear()
        twins.step(ids(1, 1))
        assert relay.methods.count("ForkCache") == forks
        assert len(relay.steps) == len(twins.cache)
        eventually(lambda: cache_use(client)[0] == before + 2)
