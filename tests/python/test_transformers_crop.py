"""crop() takes sliding and recurrent layers back whenever DynamicCache's does."""

import copy
import random
from unittest import mock

import pytest
import torch
from drop_in_support import (
    Twins,
    assert_same_generation,
    failing,
    generate,
    ids,
    import_transformers,
)
from relay import lose_reply, lose_request

import attnd

transformers = import_transformers()
pytestmark = pytest.mark.usefixtures("leaves_no_cache", "registered")
HYBRID = ["linear_attention", "full_attention"] * 2


def test_generate_may_run_one_step_too_many():
    """It does on MPS, where it learns of the end a step late."""
    late = transformers.generation.utils.DeferredStopCheck
    options = {"sliding_window": 5, "num_key_value_heads": 2, "head_dim": 16}
    with Twins("gemma3_text", **options) as twins:
        batch = {"input_ids": ids(60)}
        end = {"eos_token_id": generate(twins.local, batch).sequences[0, -3].item()}
        with (
            mock.patch.object(late, "is_supported", return_value=True),
            mock.patch("torch.Event"),
            mock.patch.object(twins.cache, "crop", wraps=twins.cache.crop) as crop,
        ):
            result = generate(twins.served, batch, cache=twins.cache, **end)
        crop.assert_called_with(-1)
        assert_same_generation(result, generate(twins.local, batch, cache=twins.usual, **end))
        twins.step(ids(50))
        assert twins.held()[0].first_kept == twins.cache.get_seq_length() - 4 - 32


@pytest.mark.parametrize("kind", ["gemma2", "llama4_text", "qwen3_next", "mamba"])
def test_prompt_lookup_after_a_prefill(kind):
    prompt = torch.arange(1, 96)[None].repeat(1, 2)[:, :100]
    with Twins(kind) as twins:
        twins.step(ids(50))
        batch = {"input_ids": prompt, "attention_mask": torch.ones(1, 150, dtype=torch.long)}
        result, expected = (
            generate(model, batch, cache=cache, prompt_lookup_num_tokens=3)
            for model, cache in ((twins.served, twins.cache), (twins.local, twins.usual))
        )
        assert_same_generation(result, expected)
        twins.step(ids(2))


@pytest.mark.parametrize("prefill", [0, 3, 70])
@pytest.mark.parametrize("kind", ["gemma2", "qwen3_next"])
def test_random_steps_failures_forks_and_crops(kind, prefill):
    chance = random.Random(prefill)
    with Twins(kind) as twins:
        if prefill:
            twins.step(ids(prefill, prefill))
        twins.both("activate_past_recording", recurrent_states_to_keep=50)
        for _ in range(6):
            # Transformers cannot crop a first pass that is shorter than its convolution.
            lengths = [chance.choice([1, 2, 7, 40]) for _ in range(chance.randint(1, 3))]
            spare = 0 if twins.cache.get_seq_length() > 4 else 5
            for length in [spare] * bool(spare) + lengths:
                tokens = torch.randint(1, 96, (2, length))
                if chance.random() < 0.5:
                    with failing(twins.served.lm_head), pytest.raises(ZeroDivisionError):
                        twins.served(tokens.flip(0), cache=twins.cache)
                twins.step(tokens)
            with twins.cache:
                twins.cache = copy.deepcopy(twins.cache)
            twins.both("crop", -chance.choice([0, 1, sum(lengths), sum(lengths) // 2]))
            twins.both("reorder_cache", torch.tensor(chance.choice([[0, 1], [1, 0], [1, 1]])))
        twins.step(ids(2, 2))


def test_a_window_that_records_still_frees_keys_and_gets_them_back():
    with Twins("gemma2") as twins:
        twins.step(ids(70, 70))
        twins.both("activate_past_recording")
        twins.step(ids(50, 50))
        twins.both("reorder_cache", torch.tensor([1, 0]))
        assert twins.held()[0].first_kept == 120 - 4 - 32
        twins.both("crop", -48)
        assert twins.held()[0].first_kept == 72 - 4
        twins.step(ids(3, 3))


def test_prompt_lookup_frees_a_windows_keys_as_it_goes():
    with Twins("gemma2") as twins:
        generate(twins.served, {"inputs": ids(100)}, cache=twins.cache, prompt_lookup_num_tokens=3)
        assert twins.held()[0].first_kept >= 105 - 4 - 32


def test_a_convolution_goes_back_past_a_second_activation():
    with Twins("lfm2", layer_types=["conv", "full_attention"], num_key_value_heads=2) as twins:
        twins.step(ids(8))
        for _ in range(2):
            twins.both("activate_past_recording")
            twins.step(ids(3))
        twins.both("crop", -5)
        twins.step(ids(2))


def test_a_window_that_records_from_the_start_can_go_back_any_distance():
    with Twins("gemma2") as twins:
        twins.cache.activate_past_recording()
        twins.served(ids(100), cache=twins.cache)
        twins.local(ids(100)[:, :10], cache=twins.usual)
        twins.cache.crop(-45)
        twins.cache.crop(-45)
        twins.step(ids(3))


@pytest.mark.parametrize(
    ("kind", "message"),
    [("gemma2", "layer 0 has freed keys"), ("qwen3_next", "layer 0 has a recurrent state")],
)
def test_what_was_not_recorded_is_refused_and_nothing_changes(kind, message):
    with Twins(kind) as twins:
        twins.step(ids(70))
        with pytest.raises(attnd.FailedPrecondition, match=message):
            twins.cache.crop(-33)
        twins.both("activate_past_recording")
        twins.step(ids(2))
        with pytest.raises(attnd.FailedPrecondition, match=message):
            twins.cache.crop(-40)
        twins.step(ids(2))


def test_a_state_from_the_middle_of_a_step_is_not_made_up():
    """DynamicCache would give the state from before the whole step, and wrong logits."""
    with Twins("qwen3_next") as twins:
        twins.step(ids(8))
        twins.both("activate_past_recording", recurrent_states_to_keep=3)
        twins.step(ids(6))
        with pytest.raises(attnd.FailedPrecondition, match="no record of it from 4 tokens ago"):
            twins.cache.crop(-4)
        twins.both("crop", -3)
        twins.step(ids(1))


def test_one_call_crops_every_layer_of_every_row(relay):
    attnd.transformers.register(relay.address)
    with Twins("qwen3_next", num_hidden_layers=4, layer_types=HYBRID) as twins:
        twins.step(ids(9, 9))
        twins.both("activate_past_recording", recurrent_states_to_keep=3)
        twins.step(ids(4, 4))
        relay.steps.clear()
        twins.both("crop", -2)
        assert relay.steps == ["truncate_cache"]
        twins.step(ids(2, 2))


def grow_a_tree(twins, start):
    """Two rows check two branches: tokens 1 and 3 follow 0, and 2 and 4 follow 1 and 3."""
    sees = torch.eye(5, dtype=torch.bool)
    sees[:, 0] = sees[2, 1] = sees[4, 3] = True
    mask = torch.cat([torch.ones(5, start, dtype=torch.bool), sees], dim=1)[None, None]
    depths = torch.tensor([[0, 1, 2, 1, 2]])
    twins.served(ids(5, 5), attention_mask=mask, position_ids=start + depths, cache=twins.cache)


@pytest.mark.parametrize("kind", ["llama", "deepseek_v3"])
@pytest.mark.parametrize("branches", [[0, 3, 4], [[0, 1, 2], [0, 3, 4]]])
def test_select_accepts_a_branch_in_one_call(kind, branches, relay):
    attnd.transformers.register(relay.address)
    branches = torch.tensor(branches)
    with Twins(kind) as twins:
        twins.step(ids(62, 62))
        grow_a_tree(twins, 62)
        relay.steps.clear()
        twins.cache.select(62, 62 + branches)
        assert (relay.steps, twins.cache.get_seq_length()) == (["select_cache"], 65)
        twins.local(ids(5, 5).gather(1, branches.expand(2, 3)), cache=twins.usual)
        twins.step(ids(2, 2))


@pytest.mark.parametrize("fault", [lose_request, lose_reply])
def test_a_selection_whose_outcome_is_unknown_is_made_once(fault, relay):
    attnd.transformers.register(relay.address)
    with Twins("llama") as twins:
        twins.step(ids(8, 8))
        grow_a_tree(twins, 8)
        relay.fail("Steps", fault)
        relay.fail("SelectCache", fault)
        twins.cache.select(8, [8, 11, 12])
        assert twins.cache._rows.state.selection
        twins.local(ids(5, 5)[:, [0, 3, 4]], cache=twins.usual)
        twins.step(ids(2, 2))


def test_a_selection_that_is_refused_changes_nothing():
    with Twins("gemma2") as twins:
        twins.step(ids(70))
        for start, positions in ((71, []), (60, [59]), (60, [70]), (60, [62, 61]), (60, [[], []])):
            with pytest.raises(attnd.InvalidArgument, match=r"start is|positions is"):
                twins.cache.select(start, positions)
        with pytest.raises(attnd.FailedPrecondition, match="layer 0 has freed keys"):
            twins.cache.select(20, [69])
        twins.step(ids(2))
    with Twins("qwen3_next") as twins:
        twins.step(ids(8))
        with pytest.raises(attnd.FailedPrecondition, match="recurrent state"):
            twins.cache.select(4, [7])
