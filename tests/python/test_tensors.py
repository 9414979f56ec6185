"""Tensors as users have them: any library, strides and byte order."""

import subprocess
import sys

import ml_dtypes
import numpy as np
import oracle
import pytest
import torch
from support import DTYPES, assert_close, assert_delta_close, assert_same, delta_inputs, normal, qkv

TORCH_DTYPES = [torch.float32, torch.float16, torch.bfloat16]
TORCH_DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")),
]


def read_only(array):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


def unaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


DISGUISES = {
    "fortran": np.asfortranarray,
    "reversed": lambda array: array[::-1, :, ::-1].copy()[::-1, :, ::-1],
    "sliced": lambda array: array.repeat(2, axis=-1)[..., ::2],
    "big-endian": lambda array: array.astype(array.dtype.newbyteorder(">")),
    "read-only": read_only,
    "unaligned": unaligned,
}


class Foreign:
    """A tensor of a library that attnd knows only through DLPack."""

    def __init__(self, tensor):
        self.tensor = tensor

    def __dlpack__(self, **options):
        return self.tensor.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.tensor.__dlpack_device__()


class ArrayApi(Foreign):
    """The same, from a library that follows the array API standard."""

    def __array_namespace__(self):
        return type(self)

    @classmethod
    def from_dlpack(cls, source):
        return cls(torch.from_dlpack(source))


class Unversioned(ArrayApi):
    """The same, from before DLPack 1.0."""

    def __dlpack__(self, stream=None):
        return self.tensor.__dlpack__()

    @classmethod
    def from_dlpack(cls, source):
        return cls(torch.from_dlpack(source.__dlpack__()))


def strided_torch(dtype, device="cpu"):
    return [torch.from_numpy(x).to(device, dtype).transpose(0, 1) for x in qkv(2, 7, 16)]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("disguise", DISGUISES.values(), ids=DISGUISES)
def test_numpy_storage_does_not_change_the_result(client, dtype, disguise):
    clean = qkv(7, 2, 16, dtype=dtype)
    q, k, v = map(disguise, clean)
    out = client.attention(q, k, v)
    assert out.dtype == q.dtype
    assert out.flags.writeable
    assert_same(out, client.attention(*clean))


@pytest.mark.parametrize("device", TORCH_DEVICES)
@pytest.mark.parametrize("dtype", TORCH_DTYPES)
def test_torch_tensors_come_back_as_torch_tensors(client, dtype, device):
    q, k, v = (x.requires_grad_() for x in strided_torch(dtype, device))
    options = {
        "mask": (torch.arange(7, device=device) > 1).expand(2, 7, 7),
        "sinks": torch.nn.Parameter(torch.tensor([0.5, -1], dtype=dtype, device=device)),
    }
    lengths = torch.tensor([7], device=device)
    out, lse = client.attention(q, k, v, q_lens=lengths, return_lse=True, **options)
    assert (out.dtype, out.device, out.requires_grad) == (dtype, q.device, False)
    assert (lse.dtype, lse.device) == (torch.float32, q.device)
    assert_close(out, oracle.attention(q, k, v, **options)[0])


def test_each_result_in_a_list_has_the_kind_of_its_q(client):
    q, k, v = qkv(3, 2, 8)
    first, second = client.attention((q, torch.from_numpy(q)), [torch.from_numpy(k), k], [v, v])
    assert isinstance(first, np.ndarray)
    assert isinstance(second, torch.Tensor)
    assert_same(first, second)


@pytest.mark.parametrize("kind", [ArrayApi, Unversioned])
@pytest.mark.parametrize("dtype", TORCH_DTYPES)
def test_dlpack_tensors_come_back_in_their_library(client, dtype, kind):
    tensors, mask = strided_torch(dtype), torch.arange(7) > 1
    out = client.attention(*map(kind, tensors), mask=kind(mask))
    assert isinstance(out, kind)
    assert out.tensor.dtype == dtype
    assert_same(out.tensor, client.attention(*tensors, mask=mask))


def test_dlpack_tensors_of_a_library_that_cannot_import_come_back_as_numpy(client):
    tensors = strided_torch(torch.bfloat16)
    out = client.attention(*map(Foreign, tensors))
    assert out.dtype == ml_dtypes.bfloat16
    assert_same(out, client.attention(*tensors))


@pytest.mark.parametrize("device", TORCH_DEVICES)
@pytest.mark.parametrize("dtype", TORCH_DTYPES)
def test_softmax_and_gated_delta_answer_in_torch(client, dtype, device):
    tokens = [torch.from_numpy(x).to(device, dtype).requires_grad_() for x in delta_inputs(9)]
    weights = client.softmax(tokens[0].mT)
    assert (weights.dtype, weights.device) == (dtype, tokens[0].device)
    assert_close(weights, oracle.softmax(tokens[0].mT))
    [out], state = client.gated_delta(*([x] for x in tokens))
    assert (out.dtype, state.dtype, state.device) == (dtype, torch.float32, tokens[0].device)
    assert_delta_close((out, state[0]), oracle.gated_delta(*tokens))


def test_softmax_and_gated_delta_answer_in_a_dlpack_library(client):
    tokens = [torch.from_numpy(x).bfloat16() for x in delta_inputs(9)]
    assert_same(client.softmax(ArrayApi(tokens[0])).tensor, client.softmax(tokens[0]))
    _, state = client.gated_delta(*map(ArrayApi, tokens))
    out, _ = client.gated_delta(*map(ArrayApi, tokens), initial_state=state)
    assert_same(out.tensor, client.gated_delta(*tokens, initial_state=state.tensor)[0])


@pytest.mark.parametrize(
    "narrow",
    [
        lambda x: x.astype(ml_dtypes.float8_e4m3fn),
        lambda x: torch.from_numpy(x).to(torch.float8_e5m2),
    ],
    ids=["numpy", "torch"],
)
def test_a_float8_mask_is_widened(client, narrow):
    inputs, mask = qkv(7, 2, 16), narrow(normal(7, 7)).T
    out = client.attention(*inputs, mask=mask)
    assert_same(out, client.attention(*inputs, mask=oracle.exact(mask).float()))


def test_rounding_a_mask_trips_none_of_numpys_alarms(client):
    inputs = qkv(1, 2, 1, 8)
    signalling_nan = np.uint64(0x7FF0000000000001).view(np.float64)
    mask = np.array([1e-300, signalling_nan])
    with np.errstate(all="raise"):
        out = client.attention(*inputs, layout="blhd", kv_lens=[1], mask=mask, scale=1e-40)
    assert_close(out[0, 1], inputs[2][0, 0])


def test_numpy_callers_never_import_torch(server):
    script = f"""
import sys, numpy, attnd
x = numpy.ones((1, 1, 8), "float32")
attnd.Client("{server.address}").attention(x, x, x)
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)
