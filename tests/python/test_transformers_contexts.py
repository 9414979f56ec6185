"""attnd.transformers.Cache saved and opened again, against models that run by themselves."""

import json
import os
import sys

import grpc
import pytest
import torch
from drop_in_support import (
    Twins,
    assert_same_generation,
    cached_models,
    download,
    generate,
    ids,
    import_transformers,
    padded_batch,
    small_config,
    small_models,
)
from support import ROOT, Server, run, tokens

import attnd
from attnd.v1 import context_pb2

transformers = import_transformers()
safetensors_torch = pytest.importorskip("safetensors.torch")
pytestmark = pytest.mark.usefixtures("leaves_no_context", "registered")
Cache = attnd.transformers.Cache

PROMPT = ids(110)


def save(model, length, name="saved"):
    with Cache(model.config) as cache:
        model(PROMPT[:, :length], cache=cache)
        return cache.save(name, model="m", tokens=PROMPT[:, :length])


def assert_goes_on(local, served, cache, prompt=PROMPT, **options):
    batch = {"input_ids": prompt, "attention_mask": torch.ones_like(prompt)}
    with cache:
        result = generate(served, batch, cache=cache, **options)
    assert_same_generation(result, generate(local, batch, **options))


@pytest.mark.parametrize("kind", ["llama", "gemma2", "qwen3_next", "lfm2"])
@pytest.mark.parametrize("length", [2, 100, 109])
def test_a_model_goes_on_from_a_saved_cache(kind, length):
    hybrid = {"layer_types": ["conv", "full_attention"], "num_key_value_heads": 2}
    local, served = cached_models(kind, **hybrid if kind == "lfm2" else {})
    assert save(served, length).length == length
    for cache in (
        Cache.open(served.config, "saved"),
        Cache.open_prefix(served.config, PROMPT, model="m"),
    ):
        assert (cache.get_seq_length(), cache.batch_size) == (length, 1)
        assert_goes_on(local, served, cache)


def test_a_model_with_no_attention_is_saved_too():
    local, served = cached_models("mamba")
    save(served, 109)
    assert_goes_on(local, served, Cache.open_prefix(served.config, PROMPT, model="m"))


def test_version_1_of_the_format_opens_and_a_later_one_is_refused(server, client):
    local, served = cached_models("mamba")
    states = {}
    for n, layer in enumerate(local(PROMPT[:, :109], use_cache=True).cache.layers):
        states |= {f"{n}.conv.0": layer.conv_states[0], f"{n}.length": torch.tensor(109)}
        states |= {f"{n}.recurrent.0": layer.recurrent_states[0]}
        states |= {f"{n}.on_server": torch.tensor(False)}
    with client.cache() as cache, grpc.insecure_channel(server.address) as channel:
        for version in (1, 2):
            header = json.dumps({"version": version, "shape": {"model_type": "mamba", "layers": 2}})
            states["attnd.transformers"] = torch.tensor(list(header.encode()), dtype=torch.uint8)
            request = context_pb2.SaveContextRequest(
                cache=cache._handle.id,
                name=str(version),
                client_state=safetensors_torch.save(states),
            )
            channel.unary_unary("/attnd.v1.Attnd/SaveContext")(request.SerializeToString())
    assert_goes_on(local, served, Cache.open(served.config, "1"))
    with pytest.raises(attnd.FailedPrecondition, match="version 2"):
        Cache.open(served.config, "2")


@pytest.mark.parametrize(
    ("kind", "changes", "held"),
    [
        ("llama", {}, [60, 99]),
        ("gemma2", {"sliding_window": 90}, [60, 99]),
        # It has freed keys.
        ("gemma2", {}, [0, 0]),
        ("qwen3_next", {}, [0, 0]),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, [0, 0]),
    ],
)
def test_only_what_can_be_cut_matches_in_part(kind, changes, held):
    # Unpatched, so that only the client knows of the states.
    local, served = small_models(kind, **changes)
    save(served, 100)
    prompts = torch.cat([PROMPT[:, :60], PROMPT[:, 61:70]], dim=1), PROMPT[:, :100]
    for prompt, length in zip(prompts, held, strict=True):
        cache = Cache.open_prefix(served.config, prompt, model="m")
        assert cache.get_seq_length() == length
        assert_goes_on(local, served, cache, prompt)
    assert Cache.open_prefix(served.config, PROMPT, model="other").batch_size == -1


@pytest.mark.parametrize("saver", [0, 1])
def test_a_patched_model_and_an_unpatched_one_open_each_others(saver):
    (local, patched), (_, plain) = cached_models("qwen3_next"), small_models("qwen3_next")
    first, second = (patched, plain) if saver else (plain, patched)
    save(first, 50)
    with Cache.open(second.config, "saved") as cache:
        second(PROMPT[:, 50:100], cache=cache)
        cache.save("longer", model="m", tokens=PROMPT[:, :100])
    assert_goes_on(local, first, Cache.open(first.config, "longer"))


@pytest.mark.parametrize("kind", ["gemma2", "qwen3_next"])
@pytest.mark.parametrize("start", [0, 50])
def test_a_cache_that_records_its_past_is_saved_without_it(kind, start):
    with Twins(kind) as twins:
        if start:
            twins.step(PROMPT[:, :start])
        twins.both("activate_past_recording")
        twins.step(PROMPT[:, start:100])
        twins.cache.save("saved", model="m", tokens=PROMPT[:, :100])
    assert_goes_on(twins.local, twins.served, Cache.open(twins.served.config, "saved"))


@pytest.mark.parametrize("kind", ["gemma2", "qwen3_next"])
def test_a_padded_row_goes_on_with_its_mask_and_in_beams(kind):
    local, served = cached_models(kind)
    batch = padded_batch()
    with Cache(served.config) as cache:
        sequences = generate(served, batch, 3, cache=cache).sequences
        with pytest.raises(attnd.FailedPrecondition, match="holds 3 rows"):
            cache.save("row")
        cache.batch_select_indices([1])
        with pytest.raises(attnd.InvalidArgument, match=r"15 tokens.* holds 14; generate"):
            cache.save("row", model="m", tokens=sequences[1])
        cache.save("row")
    mask = torch.nn.functional.pad(batch["attention_mask"][1:2], (0, 3), value=1)
    row = {"input_ids": sequences[1:2], "attention_mask": mask}
    with Cache.open(served.config, "row") as cache:
        cache.batch_repeat_interleave(2)
        result = generate(served, row, cache=cache, num_beams=2)
    assert_same_generation(result, generate(local, row, num_beams=2))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs PyTorch with a GPU")
@pytest.mark.parametrize("patched", [False, True])
def test_a_hybrids_states_in_the_client_are_restored_onto_a_gpu(patched):
    local, served = (x.cuda() for x in (cached_models if patched else small_models)("qwen3_next"))
    prompt = PROMPT.cuda()
    with Cache(served.config) as cache, torch.backends.cudnn.flags(allow_tf32=False):
        served(prompt[:, :100], cache=cache)
        cache.save("saved")
        opened = Cache.open(served.config, "saved")
        assert_goes_on(local, served, opened, prompt)
    assert opened.layers[0].conv_states[0].is_cuda
    assert opened.layers[0].recurrent_states[0].is_cuda


def test_bfloat16_states_keep_their_bits():
    served = cached_models("qwen3_next")[1].to(torch.bfloat16)
    with Cache(served.config) as cache:
        served(PROMPT[:, :100], cache=cache)
        cache.save("saved")
        with Cache.open(served.config, "saved") as opened:
            assert torch.equal(*(served(PROMPT[:, 100:], cache=x).logits for x in (cache, opened)))


@pytest.mark.parametrize(
    ("kind", "changes", "words"),
    [
        ("gemma2", {}, "model_type is 'llama'"),
        ("llama", {"num_hidden_layers": 3}, "layers is 2, but this config's is 3"),
        ("llama", {"num_key_value_heads": 4}, "num_key_value_heads is 2"),
        ("llama", {"sliding_window": 5}, "layer 0 is 'attention'"),
    ],
)
def test_a_context_of_another_shape_is_refused_by_name(kind, changes, words):
    save(cached_models("llama")[1], 20)
    config = small_config(kind, **changes)
    with pytest.raises(attnd.InvalidArgument, match=f"'saved' is of another model: its {words}"):
        Cache.open(config, "saved")
    with pytest.raises(attnd.InvalidArgument, match="'saved' is of another model"):
        Cache.open_prefix(config, PROMPT, model="m")


def test_what_cannot_be_saved_or_opened_says_why(client):
    config = small_config("llama")
    with client.cache() as cache:
        cache.append(*tokens(3)[1:])
        cache.save("raw")
    with pytest.raises(attnd.InvalidArgument, match="'raw' was not saved by attnd"):
        Cache.open(config, "raw")
    with pytest.raises(attnd.NotFound):
        Cache.open(config, "absent")
    with pytest.raises(attnd.FailedPrecondition, match="empty"):
        Cache(config).save("x")
    with pytest.raises(attnd.InvalidArgument, match="outside the cache"):
        Cache(transformers.T5Config()).save("x")
    waiting = Cache(config)
    waiting.update(*torch.zeros(2, 1, 2, 3, 16), 0)
    with pytest.raises(attnd.FailedPrecondition, match="no pass"):
        waiting.save("x")


def test_states_that_a_context_has_no_room_for_are_refused(monkeypatch):
    monkeypatch.setattr("attnd.transformers._context.MAX_CLIENT_STATE_BYTES", 6000)
    with pytest.raises(attnd.InvalidArgument, match=r"room for 6000; attnd.transformers.patch"):
        save(small_models("qwen3_next")[1], 9)
    assert save(cached_models("qwen3_next")[1], 9).length == 9


def check_processes_share(folder, models, saved, asked):
    """One saves and exits, the server is killed, and two more go on. Gives the tokens, by model."""
    (folder / "prompts.json").write_text(json.dumps([saved.tolist(), asked.tolist()]))

    def work(action, server):
        worker = ROOT / "tests/python/context_worker.py"
        command = sys.executable, worker, action, folder, *models
        done = run(*command, timeout=900, ATTND_ADDRESS=server.address)
        assert done.returncode == 0, done.stdout
        return json.loads(done.stdout.splitlines()[-1])

    with Server("--data", folder / "data") as server:
        work("save", server)
        server.process.kill()
    batch, expected = {"input_ids": asked, "attention_mask": torch.ones_like(asked)}, {}
    for path, local in models.items():
        new = generate(local, batch, 12).sequences[0, asked.shape[1] :].tolist()
        passes = [asked.shape[1] - saved.shape[1]] + [1] * (len(new) - 1)
        expected[path] = {"tokens": new, "passes": passes}
    with Server("--data", folder / "data") as server:
        assert [work(action, server) for action in ("open", "open_prefix")] == [expected] * 2
    return {path: each["tokens"] for path, each in expected.items()}


def test_processes_share_contexts_across_a_crash(tmp_path):
    models = {str(tmp_path / kind): small_models(kind)[0] for kind in ("llama", "qwen3_next")}
    for path, model in models.items():
        model.save_pretrained(path)
    check_processes_share(tmp_path, models, PROMPT[:, :100], PROMPT)


@pytest.mark.skipif(os.environ.get("ATTND_TEST_SLOW") != "1", reason="needs ATTND_TEST_SLOW=1")
def test_smollm2_answers_from_a_saved_prompt_of_4000_tokens(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = download(transformers.AutoTokenizer, name)
    local = download(transformers.AutoModelForCausalLM, name, dtype=torch.float32)
    notes = "".join(f"Box {n} is on shelf {n * 7 % 13} of the storeroom. " for n in range(300))
    saved = tokenizer(f"<|im_start|>user\n{notes}", return_tensors="pt").input_ids[:, :4000]
    assert saved.shape == (1, 4000)
    question = "\nWhere are the boxes?<|im_end|>\n<|im_start|>assistant\n"
    asked = torch.cat([saved, tokenizer(question, return_tensors="pt").input_ids], dim=1)
    print(tokenizer.decode(check_processes_share(tmp_path, {name: local}, saved, asked)[name]))
