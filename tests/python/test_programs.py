"""The examples, the demo and the server's command line, run as a user would."""

import re
import sys

import numpy as np
import pytest
from drop_in_support import download, import_transformers
from support import DEVICE, HAS_GPU, ROOT, Server, run, server_binary

import attnd

DEMO = [sys.executable, ROOT / "demo/demo.py"]
GPT2 = "openai-community/gpt2"


def run_server(*flags, listen="127.0.0.1:0"):
    return run(server_binary(), "--listen", listen, *flags)


def test_the_example_gets_an_accurate_result(server):
    done = run(sys.executable, ROOT / "client/examples/attention.py", ATTND_ADDRESS=server.address)
    assert "[(5, 8, 64), (300, 8, 64)]" in done.stdout
    assert float(re.search(r"float64: (\S+)", done.stdout)[1]) < 1e-5
    assert done.returncode == 0


def test_gpt2_writes_the_same_text_with_its_cache_on_the_server(server):
    download(import_transformers().AutoConfig, GPT2)
    example = [sys.executable, ROOT / "client/examples/gpt2_generate.py", "--model", GPT2]
    prompt = "Four score and seven years ago our fathers"
    done = run(*example, prompt, "--tokens", "60", timeout=900, ATTND_ADDRESS=server.address)
    assert done.returncode == 0, done.stdout
    local, remote = re.findall(r"^(?:local|server): +(.*)$", done.stdout, re.MULTILINE)
    assert remote == local
    # The prompt's 8 tokens and all but the last new one, which is past the first page.
    assert "held 12 layers of 67 tokens" in done.stdout


def test_the_demo_agrees_with_the_models():
    done = run(*DEMO, "--server", server_binary(), "--device", DEVICE)
    assert done.returncode == 0, done.stdout
    assert len(re.findall(r"^(gpt2|minilm).* ok$", done.stdout, re.MULTILINE)) == 7


def test_the_demo_fails_on_a_wrong_result(server, tmp_path):
    recording = dict(np.load(ROOT / "demo/recordings/gpt2-layer00.npz"))
    recording["out"] *= 1.002
    np.savez(tmp_path / "skewed.npz", **recording)
    done = run(*DEMO, "--address", server.address, "--recordings", tmp_path)
    assert "FAILED" in done.stdout
    assert done.returncode == 1


def test_sigterm_exits_with_zero():
    with Server() as server, attnd.Client(server.address) as client:
        assert client.info().devices
        assert server.stop() == 0


def test_auto_says_which_device_it_chose_and_why():
    with Server(device="auto") as server, attnd.Client(server.address) as client:
        chosen = client.info().devices[0].name
    assert re.search(rf"chose {chosen} because \w", server.output)


@pytest.mark.skipif(HAS_GPU, reason="there is a GPU")
def test_asking_for_a_gpu_that_is_not_there_is_an_error():
    done = run_server("--device", "cuda:0")
    assert done.returncode > 0
    assert "cuda:0" in done.stdout
    assert "listening" not in done.stdout


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--no-such-flag"], "--no-such-flag"),
        (["--device", "tpu"], "tpu"),
        (["--device", "cuda:x"], "cuda:x"),
        (["--max-sequences", "-1"], "--max-sequences"),
        (["--max-request-bytes", "many"], "--max-request-bytes"),
    ],
)
def test_bad_flags_are_named(flags, named):
    done = run_server(*flags)
    assert done.returncode > 0
    assert named in done.stdout


def test_a_port_in_use_is_an_error(server):
    done = run_server("--device", "cpu", listen=server.address)
    assert done.returncode > 0
    assert server.address in done.stdout


def test_a_limit_flag_is_reported_and_enforced():
    with Server("--max-sequences", "2") as server, attnd.Client(server.address) as client:
        assert client.info().limits.sequences == 2
        x = [np.zeros((1, 1, 8), np.float32)] * 3
        with pytest.raises(attnd.InvalidArgument, match="--max-sequences"):
            client.attention(x, x, x)
