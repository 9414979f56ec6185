"""Every Python example in the README and the manual runs as it is printed."""

import os
import re
import tempfile
from pathlib import Path

import certificates
import numpy as np
import oracle
import pytest
import torch
from drop_in_support import answered, download, ids, import_transformers, small_models
from outside import require
from support import (
    ROOT,
    Server,
    assert_close,
    assert_delta_close,
    assert_matches,
    delta_inputs,
    eventually,
    normal,
    qkv,
    rows,
    server_binary,
    tokens,
)
from wire import WITH_METRICS, metrics

import attnd

EXAMPLES = {
    (page.name, code)
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    for code in re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
}
# tests/deploy runs this one, as it has Triton's client.
COVERED = {(page, code) for page, code in EXAMPLES if "tritonclient" in code}

Q, K, V = WHOLE = tokens(6)
PROMPT = dict(zip("qkv", rows(WHOLE, 0, 5), strict=True))
NEXT = dict(zip(["q_next", "k_next", "v_next"], rows(WHOLE, 5, 6), strict=True))
CAUSAL = oracle.attention(*WHOLE, causal=True)[0]
SINKS = normal(4)


def example(page, word):
    """Gives a test the one example of that page that has `word`, as `code`."""
    (found,) = (each for each in EXAMPLES if each[0] == page and word in each[1])
    COVERED.add(found)
    return pytest.mark.parametrize("code", [found[1]], ids=[page])


@pytest.fixture
def run(server, client, other_client, monkeypatch, capsys, leaves_no_cache):
    """Runs code with these names, and gives all names. A comment on a print says what it prints."""
    monkeypatch.setenv("ATTND_ADDRESS", server.address)

    def run(code, **names):
        names = {"attnd": attnd, "np": np, "client": client, "other_client": other_client} | names
        exec(code.replace("localhost:50051", server.address), names)
        names["printed"] = capsys.readouterr().out.splitlines()
        for promised in re.findall(r"print\(.*  # (.*)", code):
            assert promised in names["printed"]
        return names

    return run


def test_every_example_has_a_test():
    assert COVERED == EXAMPLES


@example("README.md", "client.attention")
def test_the_first_call(code, run):
    names = run(code)
    for out, *inputs in zip(*(names[name] for name in ("out", "q", "k", "v")), strict=True):
        assert_close(out, oracle.attention(*inputs, causal=True)[0])


@example("attention.md", "client.attention")
def test_attention(code, run):
    assert_close(run(code, q=Q, k=K, v=V)["out"], CAUSAL)


@example("softmax.md", "client.softmax")
def test_softmax(code, run):
    scores, visible = normal(2, 3, 4, 5), np.arange(5) < [[5], [2]]
    expected = oracle.softmax(scores, mask=visible[:, None, None], scale=0.125)
    assert_close(run(code, scores=scores, visible=visible)["weights"], expected)


@example("gated-delta.md", "client.gated_delta")
def test_gated_delta(code, run):
    inputs, given = delta_inputs(6), {}
    for name, tensor in zip(["q", "k", "v", "g", "beta"], inputs, strict=True):
        given |= {name: tensor[:5], f"{name}1": tensor[5:]}
    names = run(code, **given)
    out, state = oracle.gated_delta(*inputs, l2norm=True)
    assert_delta_close((names["out"], names["state"][0]), (out[5:], state))


@example("python.md", "attnd.Client(")
def test_a_client(code, run):
    assert_close(run(code, q=Q, k=K, v=V)["out"], CAUSAL)


@example("python.md", "attnd.serve(")
def test_a_private_server(code, run, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(server_binary()).parent), prepend=os.pathsep)
    assert any(re.fullmatch(r"unix:/\S+ cpu", line) for line in run(code)["printed"])


@example("python.md", "return_report")
def test_a_report(code, run):
    assert float(run(code, q=Q, k=K, v=V)["printed"][-1].split()[-1]) < 1e-5


@example("caches.md", "the prompt")
def test_decoding(code, run):
    assert_close(run(code, **PROMPT, **NEXT)["out"], CAUSAL[5:])


@example("caches.md", "tree")
def test_a_tree_of_speculative_tokens(code, run, client):
    # The second and third new tokens both follow the first.
    tree = np.array([[1, 0, 0], [1, 1, 0], [1, 0, 1]], bool)
    path = [0, 1, 2, 3, 5]
    expected = oracle.attention(Q[5:], K[path], V[path])[0]
    with client.cache() as cache:
        cache.append(K[:3], V[:3])
        names = run(code, cache=cache, tree=tree, accepted=[0, 2], q=Q[3:], k=K[3:], v=V[3:])
        assert_close(names["out"][2:], expected)
        assert_close(cache.attention(Q[5:]), expected)


@example("caches.md", "keep=")
def test_a_window(code, run):
    names = run(code, q=Q, k=K, v=V)
    names["cache"].close()
    assert_close(names["out"], CAUSAL)


@example("caches.md", "key_bits")
def test_eight_bits(code, run):
    with run(code)["cache"] as cache:
        assert (cache.info().key_bits, cache.info().value_bits) == (8, 8)


@example("caches.md", "value_size")
def test_a_latent_layer(code, run, client):
    with client.cache() as cache:
        out = run(code, cache=cache, q=Q, k=K, v=K[..., :3])["out"]
    assert_close(out, oracle.attention(Q, K, K[..., :3])[0])


@example("caches.md", "savez")
def test_an_export(code, run, client, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    with client.cache() as cache:
        cache.append(K, V)
        with run(code, cache=cache)["moved"] as moved:
            assert_close(moved.attention(Q[5:]), CAUSAL[5:])


@example("caches.md", "attnd.merge")
def test_a_merge(code, run):
    names = run(code, q=Q, k=K, v=V, n=2, sinks=SINKS)
    assert_matches((names["out"], names["lse"]), oracle.attention(*WHOLE, sinks=SINKS))


@example("caches.md", "ShardedCache")
def test_shards(code, run, client, other_client):
    addresses = [client.address, other_client.address]
    names = run(code, **PROMPT | NEXT | {"q": Q[5:]}, addresses=addresses, sinks=SINKS)
    for each in names["clients"]:
        each.close()
    assert_close(names["out"], oracle.attention(Q[5:], K, V, sinks=SINKS)[0])


@example("contexts.md", "client.delete")
def test_a_saved_context(code, run, client):
    run(code, k=K, v=V)
    assert client.contexts() == []


@example("contexts.md", "manual_ids")
def test_saving_a_prompt(code, run, registered, leaves_no_context, client):
    run(code, torch=torch, model=small_models("llama")[1], manual_ids=ids(9))
    assert [(each.name, each.length) for each in client.contexts()] == [("manual", 9)]


@example("contexts.md", "Cache.open_prefix")
def test_going_on_from_a_prompt(code, run, registered, leaves_no_context):
    (local, model), prompt = small_models("llama"), ids(12)
    with attnd.transformers.Cache(model.config) as cache:
        model(prompt[:, :9], cache=cache)
        cache.save("manual", model="smollm2-135m", tokens=prompt[:, :9])
    names = run(code, model=model, ids=prompt)
    assert names["reused"] == 9
    assert torch.equal(names["out"], local.generate(prompt, max_new_tokens=20, do_sample=False))


@example("replicas.md", "attnd.Tls")
def test_credentials(code, run, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    ca = certificates.make(tmp_path, "ca")
    own = certificates.make(tmp_path, "server", signer=ca, hosts="IP:127.0.0.1")
    Path("token").write_text("sesame-4f9c\n")
    with (
        Server("--tls-cert", own.cert, "--tls-key", own.key, "--token-file", "token") as server,
        run(code.replace("attnd.example.com:50051", server.address))["client"] as client,
    ):
        assert_close(client.attention(*WHOLE, causal=True), CAUSAL)


@example("replicas.md", "draining")
def test_moving_a_cache(code, run):
    with Server("--drain-seconds", "600") as leaving, attnd.Client(leaving.address) as client:
        cache = client.cache()
        cache.append(K, V)
        leaving.process.terminate()
        eventually(lambda: cache.attention(Q[5:]) is not None and cache.draining)
        with run(code, cache=cache)["cache"] as moved:
            assert leaving.process.wait(timeout=30) == 0
            assert_close(moved.attention(Q[5:]), CAUSAL[5:])


@example("shared-memory.md", "shared_memory=")
def test_shared_memory(code, run):
    x = normal(200, 200)
    with (
        tempfile.TemporaryDirectory() as folder,
        Server("--shared-memory-socket", f"{folder}/regions", *WITH_METRICS) as server,
    ):
        code = code.replace("/run/attnd", folder).replace("localhost:50051", server.address)
        with run(code)["client"] as client:
            assert_close(client.softmax(x), oracle.softmax(x))
            assert metrics(server)["shared_memory_used_bytes"] > x.nbytes


def assert_lines_agree(code, run, **names):
    theirs, ours = (run(line, **names)["out"] for line in code.splitlines())
    assert_close(np.asarray(ours), np.asarray(theirs))


@example("migrating.md", "F.scaled_dot_product_attention")
def test_moving_from_pytorch(code, run):
    q, k, v = map(torch.from_numpy, [normal(2, 4, 3, 8), *qkv(2, 2, 5, 8)[1:]])
    assert_lines_agree(code, run, F=torch.nn.functional, q=q, k=k, v=v)


@example("migrating.md", "mx.fast")
def test_moving_from_mlx(code, run):
    mx = require("mlx.core")
    q, k, v = map(mx.array, [normal(2, 4, 3, 8), *qkv(2, 2, 5, 8)[1:]])
    assert_lines_agree(code, run, mx=mx, q=q, k=k, v=v, scale=0.3)


@example("migrating.md", "flash_attn_varlen_func")
def test_moving_from_flash_attention(code, run):
    """FlashAttention needs a GPU, so only our line runs."""
    starts = {"cu_q": torch.tensor([0, 1, 3]), "cu_k": torch.tensor([0, 2, 6])}
    out = run(code.splitlines()[1], q=Q[:3], k=K, v=V, **starts)["out"]
    assert_close(out[:1], oracle.attention(Q[:1], K[:2], V[:2], causal=True)[0])
    assert_close(out[1:], oracle.attention(Q[1:3], K[2:], V[2:], causal=True)[0])


@example("drop-ins.md", "attnd.torch")
def test_pytorch(code, run):
    with answered() as calls:
        run(code)
    assert len(calls) == 1


@example("drop-ins.md", "gpt2")
def test_transformers(code, run):
    download(import_transformers().AutoConfig, "openai-community/gpt2")
    with answered() as calls:
        run(code)
    assert len(calls) == 3 * 12


@example("drop-ins.md", "Cache.stack")
def test_a_stack(code, run):
    transformers, name = import_transformers(), "openai-community/gpt2"
    attnd.transformers.register()
    padding = {"padding_side": "left", "pad_token": "<|endoftext|>"}
    tokenizer = download(transformers.AutoTokenizer, name, **padding)
    model = download(transformers.AutoModelForCausalLM, name, attn_implementation="attnd")
    run(code, model=model, tokenizer=tokenizer, torch=torch)


@example("drop-ins.md", "patch(model)")
def test_gated_delta_layers(code, run):
    import_transformers()
    with answered() as attention, answered("gated_delta") as delta:
        run(code)
    assert (len(attention), len(delta)) == (1, 3)
