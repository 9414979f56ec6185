"""CUDA tensors go down with one wait and come back in one copy, by every carrier.

Without a GPU, tensors on the CPU stand in for them, which tests all but the calls into CUDA.
"""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support import delta_inputs, normal, qkv, tokens
from test_mailboxes import shared  # noqa: F401

import attnd
from attnd._tensors import _arrays, _cuda, _gpu
from attnd._transport import _mailbox

GPU = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture
def downloads(monkeypatch):
    """The number of tensors that each wait brought down."""
    found, download, upload = [], _gpu.download, _arrays.from_numpy
    monkeypatch.setattr(_gpu, "download", lambda x, to: found.append(len(x)) or download(x, to))
    monkeypatch.setattr("attnd._caches._repeats._FORMS", {})
    if GPU == "cpu":
        monkeypatch.setattr(_gpu, "is_on_gpu", lambda tensor: True)
        monkeypatch.setattr(_cuda, "upload", lambda _, copy: ctypes.memmove(*copy))
        monkeypatch.setattr(_cuda, "download", lambda _, some: [ctypes.memmove(*x) for x in some])
        monkeypatch.setattr(_gpu, "pinned", lambda size, device: np.empty(size, np.uint8))
        monkeypatch.setattr(_gpu, "finish_work", lambda arrays: None)
        monkeypatch.setattr(_gpu, "pin", lambda memory, device: False)
        copied = lambda x: x.copy() if isinstance(x, np.ndarray) else x  # noqa: E731
        monkeypatch.setattr(_arrays, "from_numpy", lambda x, like: upload(copied(x), like))
    return found


@pytest.fixture(params=["grpc", "shared memory"])
def carrier(request, shared):  # noqa: F811
    path = "" if request.param == "grpc" else shared.path
    with attnd.Client(shared.address, shared_memory=path) as client:
        yield client


def on_gpu(value):
    if isinstance(value, list | tuple):
        return [on_gpu(item) for item in value]
    return torch.from_numpy(value).to(GPU) if isinstance(value, np.ndarray) else value


def assert_on_gpu(results, expected):
    torch.testing.assert_close(results, on_gpu(expected), rtol=0, atol=0)


def test_a_step_waits_once_for_its_tensors(carrier, downloads):
    def decode(kind):
        with carrier.cache() as a, carrier.cache() as b:
            for t in range(3):
                step = kind([x + t for x in tokens(2)])
                yield a.attention(*[x[None].swapaxes(1, 2) for x in step], layout="bhld")
                yield carrier.attention(*[[x, x[1:]] for x in step], caches=[a, b], layer=1)

    assert_on_gpu(list(decode(on_gpu)), list(decode(list)))
    assert downloads == [3, 6, 3, 3, 3, 3]


def test_so_does_a_repeated_step_with_gates_of_another_dtype(carrier, downloads):
    def decode(kind):
        with carrier.cache() as cache:
            return [cache.gated_delta(*kind(delta_inputs(1, dtype=np.float16))) for _ in range(2)]

    assert_on_gpu(decode(on_gpu), decode(list))
    assert downloads[-1] == 5


def test_a_step_is_announced_unless_its_copies_need_a_kernel(shared, downloads):  # noqa: F811
    q, k, v = on_gpu(tokens(2))
    with attnd.Client(shared.address, shared_memory=shared.path) as client, client.cache() as cache:
        for values, announced in (v, 1), (v[..., ::2], 1), (v, 3):
            cache.attention(q, k, values, layer=values.shape[-1])
            (region,) = client._connections.regions._idle
            assert region._words[_mailbox._ANNOUNCED] == announced


def test_threads_that_have_never_used_the_gpu_get_their_own_results(carrier, downloads):
    """Of 2 bytes and up, and on both sides of the sizes at which the copies change."""

    def repeat(v):
        with carrier.cache() as cache:
            return [cache.attention(v, v, v, window=(0, 0)) for _ in range(5)]

    shapes = (1, 1, 1), (3, 1, 3), (64, 4, 128), (65, 4, 128), (129, 4, 128)
    inputs = [on_gpu(normal(*shape, dtype=np.float16)) for shape in shapes]
    with ThreadPoolExecutor(len(inputs)) as pool:
        assert_on_gpu(list(pool.map(repeat, inputs)), [[v] * 5 for v in inputs])


@pytest.mark.parametrize("kind", [list, on_gpu])
def test_a_result_may_have_another_shape_than_the_last_one(carrier, downloads, kind):
    """One query reads layers whose values differ in size. Each result has memory of its own."""
    q, values = normal(1, 1, 8), [normal(1, 1, size) + i for i, size in enumerate((4, 4, 6, 6, 2))]
    with carrier.cache() as cache:
        for layer, v in enumerate(values):
            cache.append(q, v, layer=layer)
        outs = [cache.attention(*kind([q]), layer=layer) for layer in range(len(values))]
    torch.testing.assert_close(outs, kind(values))


def test_calls_may_leave_inference_mode(carrier, downloads):
    step = on_gpu(tokens(2))
    with torch.inference_mode():
        expected = carrier.attention(*step)
    assert carrier.attention(*step).equal(expected)


@pytest.mark.parametrize("length", [0, 1, 2100, 9001], ids=["empty", "small", "chunked", "split"])
def test_strided_tensors_of_any_size_keep_their_bits(carrier, downloads, length):
    q = normal(4, length, 128, dtype=np.float16)
    _, k, v = qkv(5, 1, 256, dtype=np.float16)

    def call(q, k, v):
        mask = np.arange(5) > 0
        yield carrier.attention(
            q.swapaxes(0, 1), k[..., ::2], v[..., :127], mask=mask, return_lse=True
        )
        yield carrier.softmax(q[:, :1, 3::200])

    assert_on_gpu(list(call(*on_gpu([q, k, v]))), list(call(q, k, v)))
    assert downloads


@pytest.mark.skipif(GPU == "cpu", reason="no GPU")
@pytest.mark.parametrize("length", [1, 9001], ids=["small", "split"])
def test_a_call_waits_for_the_work_on_the_callers_stream(carrier, length):
    k = torch.zeros(length, 4, 64, device=GPU)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()), carrier.cache() as cache:
        torch.cuda._sleep(100_000_000)
        cache.append(k.fill_(1), k)
        assert (cache.export()["k.0"] == 1).all()


@pytest.mark.skipif(GPU == "cpu", reason="no GPU")
def test_it_waits_when_its_last_tensor_is_empty(carrier):
    x = torch.zeros(1, 4, 64, device=GPU)
    for value in range(3):
        torch.cuda._sleep(100_000_000)
        batch = [x.fill_(value), x[:0]]
        assert (carrier.attention(batch, batch, batch)[0] == value).all()


@pytest.mark.skipif(GPU == "cpu", reason="no GPU")
def test_a_region_is_pinned_for_the_callers_gpu(shared):  # noqa: F811
    with attnd.Client(shared.address, shared_memory=shared.path) as client:
        client.softmax(torch.ones(3, device=GPU))
        (region,) = client._connections.regions._idle
        assert torch.from_numpy(region._bytes.array).is_pinned()
