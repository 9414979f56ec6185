"""Addresses, reports, statuses and sharing, for the blocking client."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import oracle
import pytest
from support import DEVICE, assert_close, assert_same, delta_inputs, hang, qkv, stub_server

import attnd
from attnd.v1 import attention_pb2, attnd_pb2, tensor_pb2

SMALL = qkv(4, 2, 8)
CHUNKED = [np.zeros((1024, 8, 64), np.float32)] * 3


def reply(shape, data, **fields):
    out = tensor_pb2.Tensor(dtype=tensor_pb2.DTYPE_FLOAT32, shape=shape, data=data)
    return attention_pb2.AttentionReply(out=out, **fields)


def call_stub(replies, inputs, **options):
    def answer(path, messages, context):
        list(messages)
        yield from (
            each if isinstance(each, bytes) else each.SerializeToString() for each in replies
        )

    with stub_server(answer) as address, attnd.Client(address) as client:
        return client.attention(*inputs, **options)


def test_the_address_is_read_when_the_client_is_made(server, monkeypatch):
    monkeypatch.setenv("ATTND_ADDRESS", server.address)
    with attnd.Client() as client:
        monkeypatch.delenv("ATTND_ADDRESS")
        assert client.info().version
    with attnd.Client() as never_connected:
        assert never_connected.address == "127.0.0.1:50051"


def test_info_gives_the_devices_and_limits(client):
    info = client.info(timeout=np.inf)
    assert DEVICE in (info.devices[0].name, "auto")
    assert (info.limits.request_bytes, info.limits.sequences) == (2**31, 2**20)


def test_the_report_follows_the_results(client):
    out, lse, report = client.attention(*SMALL, return_lse=True, return_report=True)
    assert (out.shape, lse.shape) == ((4, 2, 8), (4, 2))
    assert report.device == client.info().devices[0].name
    assert report.kernel
    assert report.batch_size == 1
    assert report.compute_seconds > 0
    assert report.verification is None


def test_verification_reports_the_error_that_the_oracle_finds(client):
    inputs = qkv(9, 2, 64, dtype=np.float16)
    out, report = client.attention(*inputs, verify=True, return_report=True)
    error = oracle.relative_error(out, oracle.attention(*inputs)[0])
    assert report.verification.relative_error == pytest.approx(error, rel=1e-3)
    assert (report.verification.passed, report.verification.rows_checked) == (True, 18)
    assert_same(client.attention(*inputs, verify=True), out)


def test_a_failed_verification_raises_unless_it_is_reported():
    failed = [reply([1], bytes(4), verification={"relative_error": 0.25, "tolerance": 1e-5})]
    with pytest.raises(attnd.VerificationFailed, match=r"0\.25"):
        call_stub(failed, SMALL, verify=True)
    _, report = call_stub(failed, SMALL, verify=True, return_report=True)
    assert not report.verification.passed


def test_fields_of_a_newer_server_are_ignored():
    # Field 15 as a varint, a fixed64, a fixed32 and bytes.
    unknown = b"\x78\x81\x01" + b"\x79" + bytes(8) + b"\x7d" + bytes(4) + b"\x7a\x02hi"
    message = unknown + reply([1], np.float32(3).tobytes()).SerializeToString() + unknown
    assert call_stub([message], SMALL).tolist() == [3]


def test_a_chunked_reply_may_be_cut_anywhere():
    header = reply([2], None, lse={"dtype": tensor_pb2.DTYPE_FLOAT32, "shape": [1]})
    data = np.array([1, 2, 3], "<f4").tobytes()
    replies = [attnd_pb2.ChunkedReply(header={"attention": header})]
    replies += [attnd_pb2.ChunkedReply(chunk=cut) for cut in (data[:3], b"", data[3:9], data[9:])]
    out, lse = call_stub(replies, CHUNKED, return_lse=True)
    assert (out.tolist(), lse.tolist()) == ([1, 2], [3])
    with pytest.raises(attnd.ServerError, match=r"9 bytes.*12"):
        call_stub(replies[:-1], CHUNKED, return_lse=True)


@pytest.mark.parametrize("inputs", [SMALL, CHUNKED], ids=["unary", "chunked"])
@pytest.mark.parametrize(
    ("code", "kind"),
    [
        (grpc.StatusCode.RESOURCE_EXHAUSTED, attnd.ResourceExhausted),
        (grpc.StatusCode.UNAVAILABLE, attnd.Unavailable),
        (grpc.StatusCode.UNIMPLEMENTED, attnd.ServerError),
    ],
)
def test_each_status_has_its_exception(inputs, code, kind):
    with (
        stub_server(lambda path, messages, context: context.abort(code, "the reason")) as address,
        attnd.Client(address) as client,
        pytest.raises(kind, match="the reason") as raised,
    ):
        client.attention(*inputs)
    copy = pickle.loads(pickle.dumps(raised.value))
    assert isinstance(copy, attnd.Error)
    assert (copy.code, str(copy)) == (code, str(raised.value))


@pytest.mark.parametrize(
    ("operation", "inputs"),
    [
        ("attention", SMALL),
        ("attention", CHUNKED),
        ("softmax", SMALL[:1]),
        ("gated_delta", delta_inputs(3)),
    ],
)
def test_a_silent_server_ends_in_the_timeout(operation, inputs):
    with (
        stub_server(hang) as address,
        attnd.Client(address) as client,
        pytest.raises(attnd.DeadlineExceeded),
    ):
        getattr(client, operation)(*inputs, timeout=0.1)


def test_a_missing_server_is_named(tmp_path):
    address = f"unix:{tmp_path}/nobody"
    with attnd.Client(address) as client, pytest.raises(attnd.Unavailable, match="nobody"):
        client.info()


@pytest.mark.parametrize("inputs", [SMALL, CHUNKED], ids=["unary", "chunked"])
def test_a_closed_client_says_so(server, inputs):
    with attnd.Client(server.address) as client:
        client.close()
    with pytest.raises(attnd.Cancelled, match="closed"):
        client.attention(*inputs)


def test_threads_share_a_client_and_get_their_own_reports(client):
    def call(length):
        inputs = qkv(length, 2, 8)
        out, report = client.attention(*inputs, verify=True, return_report=True)
        assert_close(out, oracle.attention(*inputs)[0])
        return report.verification.rows_total

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(call, range(1, 41))) == list(range(2, 82, 2))
