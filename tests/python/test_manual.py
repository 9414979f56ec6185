"""Every Python example in the README and the manual runs as it is printed."""

import os
import re
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import certificates
import numpy as np
import oracle
import pytest
import torch
from drop_in_support import answered, download, import_transformers
from manual import example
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

Q, K, V = WHOLE = tokens(6)
PROMPT = dict(zip("qkv", rows(WHOLE, 0, 5), strict=True))
NEXT = dict(zip(["q_next", "k_next", "v_next"], rows(WHOLE, 5, 6), strict=True))
CAUSAL = oracle.attention(*WHOLE, causal=True)[0]
SINKS = normal(4)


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


def test_the_readmes_saved_context(run, leaves_no_context):
    names = run(example("README.md", "cache.save"), q=Q[5:], k=K, v=V)
    assert_close(names["out"], CAUSAL[5:])


def test_the_tutorial(run, leaves_no_context, monkeypatch):
    download(import_transformers().AutoConfig, "HuggingFaceTB/SmolLM2-135M-Instruct")
    monkeypatch.setitem(topics, "execmodel", topics["execmodel"][:300])
    steps = [
        example("tutorial.md", "from_pretrained"),
        example("tutorial.md", "cache.save"),
        example("tutorial.md", "open_prefix"),
        example("tutorial.md", "Cache.stack"),
    ]
    # It turns gradients off for good.
    with torch.enable_grad():
        names = run("".join(steps).replace("max_new_tokens=20", "max_new_tokens=4"))
        model, batch = names["model"], names["batch"]
        model.set_attn_implementation("sdpa")
        expected = model.generate(**batch, max_new_tokens=4)
    assert torch.equal(names["answers"], expected)
    assert torch.equal(names["answer"][0, -4:], expected[0, -4:])


def test_batch_forms(run):
    names = run(example("api.md", "packed ="), q=Q, k=K, v=V)
    for row, (start, stop) in enumerate([(0, 2), (2, 6)]):
        expected = oracle.attention(*rows(WHOLE, start, stop))[0]
        assert_close(names["listed"][row], expected)
        assert_close(names["packed"][start:stop], expected)
        assert_close(names["padded"][row, : stop - start], expected)


def test_the_kernels_name(run):
    (name,) = run(example("kernels.md", "report.kernel"), q=Q, k=K, v=V)["printed"]
    assert f"`{name}`" in (ROOT / "docs/kernels.md").read_text()


def test_a_limit(run, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(server_binary()).parent), prepend=os.pathsep)
    run(example("server.md", "--max-sequences"))


def test_reading_a_manifest(run):
    manifest = min(ROOT.glob("tests/python/contexts-version-1/contexts/*"))
    size = run(example("context-format.md", "struct"), manifest=manifest)["size"]
    assert 16 < size <= manifest.stat().st_size


def test_attention(run):
    assert_close(run(example("attention.md", "client.attention"), q=Q, k=K, v=V)["out"], CAUSAL)


def test_softmax(run):
    code = example("softmax.md", "client.softmax")
    scores, visible = normal(2, 3, 4, 5), np.arange(5) < [[5], [2]]
    expected = oracle.softmax(scores, mask=visible[:, None, None], scale=0.125)
    assert_close(run(code, scores=scores, visible=visible)["weights"], expected)


def test_gated_delta(run):
    code = example("gated-delta.md", "client.gated_delta")
    inputs, given = delta_inputs(6), {}
    for name, tensor in zip(["q", "k", "v", "g", "beta"], inputs, strict=True):
        given |= {name: tensor[:5], f"{name}1": tensor[5:]}
    names = run(code, **given)
    out, state = oracle.gated_delta(*inputs, l2norm=True)
    assert_delta_close((names["out"], names["state"][0]), (out[5:], state))


def test_a_client(run):
    assert_close(run(example("python.md", "attnd.Client"), q=Q, k=K, v=V)["out"], CAUSAL)


def test_a_private_server(run, monkeypatch):
    code = example("python.md", "attnd.serve(")
    monkeypatch.setenv("PATH", str(Path(server_binary()).parent), prepend=os.pathsep)
    assert any(re.fullmatch(r"unix:/\S+ cpu", line) for line in run(code)["printed"])


def test_a_report(run):
    code = example("python.md", "return_report")
    assert float(run(code, q=Q, k=K, v=V)["printed"][-1].split()[-1]) < 1e-5


def test_decoding(run):
    assert_close(run(example("caches.md", "the prompt"), **PROMPT, **NEXT)["out"], CAUSAL[5:])


def test_a_tree_of_speculative_tokens(run, client):
    code = example("caches.md", "tree")
    # The second and third new tokens both follow the first.
    tree = np.array([[1, 0, 0], [1, 1, 0], [1, 0, 1]], bool)
    path = [0, 1, 2, 3, 5]
    expected = oracle.attention(Q[5:], K[path], V[path])[0]
    with client.cache() as cache:
        cache.append(K[:3], V[:3])
        names = run(code, cache=cache, tree=tree, accepted=[0, 2], q=Q[3:], k=K[3:], v=V[3:])
        assert_close(names["out"][2:], expected)
        assert_close(cache.attention(Q[5:]), expected)


def test_a_window(run):
    names = run(example("caches.md", "keep="), q=Q, k=K, v=V)
    names["cache"].close()
    assert_close(names["out"], CAUSAL)


def test_eight_bits(run):
    code = example("caches.md", "key_bits")
    with run(code)["cache"] as cache:
        assert (cache.info().key_bits, cache.info().value_bits) == (8, 8)


def test_a_latent_layer(run, client):
    q, k = normal(3, 2, 576), normal(3, 1, 576)
    with client.cache() as cache:
        out = run(example("caches.md", "value_size"), cache=cache, q=q, k=k)["out"]
    assert_close(out, oracle.attention(q, k, k[..., :512])[0])


def test_an_export(run, client, monkeypatch, tmp_path):
    code = example("caches.md", "savez")
    monkeypatch.chdir(tmp_path)
    with client.cache() as cache:
        cache.append(K, V)
        with run(code, cache=cache)["moved"] as moved:
            assert_close(moved.attention(Q[5:]), CAUSAL[5:])


def test_a_merge(run):
    names = run(example("caches.md", "attnd.merge"), q=Q, k=K, v=V, n=2, sinks=SINKS)
    assert_matches((names["out"], names["lse"]), oracle.attention(*WHOLE, sinks=SINKS))


def test_shards(run, client, other_client):
    code = example("caches.md", "ShardedCache")
    addresses = [client.address, other_client.address]
    names = run(code, **PROMPT | NEXT | {"q": Q[5:]}, addresses=addresses, sinks=SINKS)
    for each in names["clients"]:
        each.close()
    assert_close(names["out"], oracle.attention(Q[5:], K, V, sinks=SINKS)[0])


def test_a_saved_context(run, client):
    run(example("contexts.md", "client.delete"), k=K, v=V)
    assert client.contexts() == []


def test_credentials(run, monkeypatch, tmp_path):
    code = example("replicas.md", "attnd.Tls")
    monkeypatch.chdir(tmp_path)
    ca = certificates.make(tmp_path, "ca")
    own = certificates.make(tmp_path, "server", signer=ca, hosts="IP:127.0.0.1")
    Path("token").write_text("sesame-4f9c\n")
    with (
        Server("--tls-cert", own.cert, "--tls-key", own.key, "--token-file", "token") as server,
        run(code.replace("attnd.example.com:50051", server.address))["client"] as client,
    ):
        assert_close(client.attention(*WHOLE, causal=True), CAUSAL)


def test_moving_a_cache(run):
    code = example("replicas.md", "draining")
    with Server("--drain-seconds", "600") as leaving, attnd.Client(leaving.address) as client:
        cache = client.cache()
        cache.append(K, V)
        leaving.process.terminate()
        eventually(lambda: cache.attention(Q[5:]) is not None and cache.draining)
        with run(code, cache=cache)["cache"] as moved:
            assert leaving.process.wait(timeout=30) == 0
            assert_close(moved.attention(Q[5:]), CAUSAL[5:])


def test_shared_memory(run):
    code = example("shared-memory.md", "shared_memory=")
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


def test_moving_from_pytorch(run):
    code = example("migrating.md", "F.scaled_dot_product_attention")
    q, k, v = map(torch.from_numpy, [normal(2, 4, 3, 8), *qkv(2, 2, 5, 8)[1:]])
    assert_lines_agree(code, run, F=torch.nn.functional, q=q, k=k, v=v)


def test_moving_from_mlx(run):
    code = example("migrating.md", "mx.fast")
    mx = require("mlx.core")
    q, k, v = map(mx.array, [normal(2, 4, 3, 8), *qkv(2, 2, 5, 8)[1:]])
    assert_lines_agree(code, run, mx=mx, q=q, k=k, v=v, scale=0.3)


def test_moving_from_flash_attention(run):
    code = example("migrating.md", "cu_q.diff()")
    starts = {"cu_q": torch.tensor([0, 1, 3]), "cu_k": torch.tensor([0, 2, 6])}
    out = run(code, q=Q[:3], k=K, v=V, **starts)["out"]
    assert_close(out[:1], oracle.attention(Q[:1], K[:2], V[:2], causal=True)[0])
    assert_close(out[1:], oracle.attention(Q[1:3], K[2:], V[2:], causal=True)[0])


def test_moving_from_onnx(run):
    q, k, v = (x.swapaxes(0, 1)[None] for x in (Q[:4], K, V))
    out = run(example("migrating.md", "window=(2, None)"), q=q, k=k, v=v)["out"]
    # The fourth query sees the second key to the fourth.
    assert_close(out[0, :, 3], oracle.attention(Q[3:4], K[1:4], V[1:4])[0][0])


def test_pytorch(run):
    code = example("drop-ins.md", "attnd.torch")
    with answered() as calls:
        run(code)
    assert len(calls) == 1


def test_transformers(run):
    code = example("drop-ins.md", "gpt2")
    download(import_transformers().AutoConfig, "openai-community/gpt2")
    with answered() as calls:
        run(code)
    assert len(calls) == 3 * 12


def test_gated_delta_layers(run):
    code = example("drop-ins.md", "patch(model)")
    import_transformers()
    with answered() as attention, answered("gated_delta") as delta:
        run(code)
    assert (len(attention), len(delta)) == (1, 3)
