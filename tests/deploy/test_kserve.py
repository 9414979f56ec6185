"""Triton's own client, as it comes, against the server's KServe protocol."""

import queue
import re

import ml_dtypes
import numpy as np
import pytest
import tritonclient.grpc as triton
from programs import ROOT, serving
from tritonclient.grpc import service_pb2
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

RANDOM = np.random.default_rng(0)


@pytest.fixture(scope="module")
def client(address):
    with triton.InferenceServerClient(address) as client:
        yield client


def normal(*shape, dtype=np.float32):
    return RANDOM.standard_normal(shape).astype(dtype)


def inputs(**arrays):
    return [
        triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(
            array
        )
        for name, array in arrays.items()
    ]


def softmax(x, axis=-1):
    weights = np.exp(x.astype(np.float64))
    return weights / weights.sum(axis, keepdims=True)


def test_health_and_metadata(client):
    assert client.is_server_live()
    assert client.is_server_ready()
    assert client.get_server_metadata().name == "attnd"
    assert [client.is_model_ready(name) for name in ("softmax", "resnet")] == [True, False]
    assert [client.is_model_ready("softmax", version) for version in "12"] == [True, False]
    with pytest.raises(InferenceServerException, match=r"NOT_FOUND.*the models are attention"):
        client.get_model_metadata("resnet")


@pytest.mark.parametrize("model", ["attention", "softmax", "gated_delta"])
def test_a_request_made_from_the_metadata_gets_what_that_promises(client, model):
    metadata, config = client.get_model_metadata(model), client.get_model_config(model).config
    assert [(x.name, x.dims) for x in config.input] == [(x.name, x.shape) for x in metadata.inputs]
    assert {x.data_type for x in config.output} == {triton.model_config_pb2.TYPE_FP32}
    arrays = {x.name: normal(*[2] * len(x.shape)) for x in metadata.inputs}
    response = client.infer(model, inputs(**arrays), request_id="mine").get_response()
    assert (response.model_name, response.id) == (model, "mine")
    assert [(x.name, x.datatype, len(x.shape)) for x in response.outputs] == [
        (x.name, x.datatype, len(x.shape)) for x in metadata.outputs
    ]


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(np.float32, 1e-5), (np.float16, 1e-3), (ml_dtypes.bfloat16, 5e-3)]
)
def test_attention_with_a_mask_lengths_and_parameters(client, dtype, tolerance):
    q, k, v = (normal(2, 3, 11, 16, dtype=dtype) for _ in range(3))
    mask = (RANDOM.random((11, 11)) < 0.7) | (np.arange(11) == 0)
    lengths = {"q_lens": np.int32([11, 11]), "kv_lens": np.int64([11, 9])}
    result = client.infer(
        "attention",
        inputs(q=q, k=k, v=v, mask=mask, q_offsets=np.int32([0]), **lengths),
        outputs=[triton.InferRequestedOutput("out")],
        parameters={"layout": "bhld", "causal": True, "scale": 0.3},
    )
    visible = np.tril(mask) & (np.arange(11) < lengths["kv_lens"][:, None, None, None])
    q, k, v = (x.astype(np.float64) for x in (q, k, v))
    expected = softmax(np.where(visible, 0.3 * q @ k.mT, -np.inf)) @ v
    assert result.as_numpy("lse") is None
    error = result.as_numpy("out").astype(np.float64) - expected
    assert np.linalg.norm(error) < tolerance * np.linalg.norm(expected)


def test_the_gated_delta_rule(client):
    q, k, v, g = normal(1, 2, 4), normal(1, 2, 4), normal(1, 2, 3), np.float32([[-1, -2]])
    start = normal(1, 2, 4, 3)
    arrays = inputs(q=q, k=k, v=v, g=g, initial_state=start)
    result = client.infer("gated_delta", arrays, parameters={"delta": False, "scale": 1})
    state = np.exp(g)[..., None, None] * start + k[..., None] * v[..., None, :]
    np.testing.assert_allclose(result.as_numpy("state"), state, atol=1e-5)
    np.testing.assert_allclose(result.as_numpy("out"), (q[..., None] * state).sum(2), atol=1e-5)


def test_a_stream_answers_in_order_and_outlasts_a_bad_request(client):
    x, answers = normal(3, 5), queue.Queue()
    client.start_stream(lambda result, error: answers.put(error or result))
    for axis in 0, 7, 1:
        client.async_stream_infer("softmax", inputs(x=x), parameters={"axis": axis})
    first, second, third = (answers.get(timeout=60) for _ in range(3))
    client.stop_stream()
    np.testing.assert_allclose(first.as_numpy("out"), softmax(x, 0), atol=1e-6)
    assert "INVALID_ARGUMENT: axis" in second.message()
    np.testing.assert_allclose(third.as_numpy("out"), softmax(x, 1), atol=1e-6)


def test_a_stream_that_asks_is_told_that_a_response_is_the_last(client):
    answers = queue.Queue()
    client.start_stream(lambda result, error: answers.put(error or result))
    client.async_stream_infer("softmax", inputs(x=normal(1)), enable_empty_final_response=True)
    answer = answers.get(timeout=60)
    client.stop_stream()
    assert answer.get_response().parameters["triton_final_response"].bool_param
    assert answer.as_numpy("out") == 1


def test_what_only_triton_can_do_is_refused_by_name(client):
    def refusal(tensors, **options):
        with pytest.raises(InferenceServerException, match="INVALID_ARGUMENT") as failure:
            client.infer("softmax", tensors, **options)
        return failure.value.message()

    x, out = inputs(x=normal(4)), triton.InferRequestedOutput("out")
    out.set_shared_memory("region", 16)
    assert 'output "out" has the parameter "shared_memory_' in refusal(x, outputs=[out])
    assert "class_count" in refusal(x, outputs=[triton.InferRequestedOutput("out", class_count=2)])
    assert 'no parameter "sequence_' in refusal(x, sequence_id=7, sequence_start=True)
    mask = triton.InferInput("mask", [4], "FP32").set_shared_memory("region", 16)
    assert 'input "mask" has the parameter "shared_memory_' in refusal([*x, mask])


def x_of(datatype="FP32", shape=(2,), name="x", **fields):
    return {"name": name, "datatype": datatype, "shape": shape, **fields}


def infer_softmax(client, **fields):
    usual = {"model_name": "softmax", "inputs": [x_of()], "raw_input_contents": [bytes(8)]}
    return client._client_stub.ModelInfer(service_pb2.ModelInferRequest(**usual | fields))


def test_hints_that_change_no_result_are_accepted(client):
    hints = {"binary_data_size": {"int64_param": 8}, "content_type": {"string_param": "np"}}
    response = infer_softmax(
        client,
        inputs=[x_of(parameters=hints)],
        outputs=[{"name": "out", "parameters": {"binary_data": {"bool_param": True}}}],
        parameters={"priority": {"uint64_param": 1}, "timeout": {"int64_param": 10**7}},
    )
    assert response.raw_output_contents == [np.float32([0.5, 0.5]).tobytes()]


def test_typed_contents_may_be_long_and_an_empty_batch_has_empty_lengths(client):
    x = x_of(shape=[1024], contents={"fp32_contents": [0] * 1024})
    response = infer_softmax(client, inputs=[x], raw_input_contents=[])
    assert response.raw_output_contents == [np.full(1024, 2.0**-10, np.float32).tobytes()]
    empty = normal(0, 2, 8)
    result = client.infer("attention", inputs(q=empty, k=empty, v=empty, q_lens=np.int32([])))
    assert list(result.get_output("out").shape) == [0, 2, 8]


def test_the_server_knows_every_field_of_tritons_request():
    """It would skip any other without a word."""

    def fields(message):
        for field in message.fields:
            yield message, field
            if field.message_type and not field.message_type.GetOptions().map_entry:
                yield from fields(field.message_type)

    ours = (ROOT / "proto/kserve/inference.proto").read_text()
    parts = service_pb2.ModelInferRequest, service_pb2.InferParameter
    for message, field in (pair for part in parts for pair in fields(part.DESCRIPTOR)):
        body = re.search(rf"^( *)message {message.name} {{$(.*?)^\1}}", ours, re.M | re.S)[2]
        assert f" {field.name} = {field.number};" in body, field.full_name


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"inputs": [], "raw_input_contents": []}, "x is missing"),
        ({"inputs": [x_of(name="y\n")]}, 'no input "y\\n"; this model\'s are x, mask, sinks'),
        ({"inputs": [x_of(), x_of()]}, "raw_input_contents has 1 entries, but there are 2"),
        ({"inputs": [x_of(), x_of()], "raw_input_contents": [bytes(8)] * 2}, "x is given twice"),
        ({"inputs": [x_of("FP64", [1])]}, 'x has datatype "FP64"'),
        ({"inputs": [x_of("INT32")]}, "x is INT32, but needs FP32"),
        ({"inputs": [x_of("INT32", name="sinks")]}, "sinks is INT32, but needs FP32"),
        ({"inputs": [x_of(shape=[3])]}, "x has 8 bytes of contents, which is not shape [3]"),
        ({"inputs": [x_of(shape=[-1, -2])]}, "not shape [-1, -2]"),
        ({"inputs": [x_of(shape=[2**62, 2**62, 2])]}, "x has 8 bytes"),
        ({"inputs": [x_of("FP16")], "raw_input_contents": []}, "need raw_input_contents"),
        ({"parameters": {"causal": {"bool_param": True}}}, "are scale, max_bias, axis"),
        (
            {"parameters": {"axis": {"double_param": 0.5}}},
            'axis is "0.5", but needs to be a 32-bit',
        ),
        ({"outputs": [{"name": "lse"}]}, 'no output "lse"; this model has out'),
        ({"outputs": [{}] * 300}, "more than 256"),
        ({"outputs": [{"parameters": {str(i): {} for i in range(300)}}]}, "more than 256"),
        ({"inputs": [x_of(contents={"bytes_contents": [b""] * 300})]}, "more than 256"),
        ({"parameters": {"triton_new": {"bool_param": True}}}, 'no parameter "triton_new"'),
        (
            {"inputs": [x_of(parameters={"scale": {"double_param": 2}})]},
            'input "x" has the parameter "scale"',
        ),
        (
            {"outputs": [{"name": "out", "parameters": {"content_type": {"string_param": "pd"}}}]},
            'output "out" has the parameter "content_type"',
        ),
        (
            {"inputs": [x_of(contents={"fp32_contents": [1, 2]})]},
            "x has fp32_contents, but the request has raw_input_contents",
        ),
        (
            {"inputs": [x_of(contents={"fp64_contents": [1, 2]})], "raw_input_contents": []},
            "x has fp64_contents, but FP32 needs fp32_contents",
        ),
        (
            {
                "inputs": [x_of(), x_of(shape=[0], name="sinks")],
                "raw_input_contents": [bytes(8), b""],
            },
            "sinks is empty, but x is not",
        ),
        ({"id": "x" * 257}, "id has 257 bytes"),
    ],
)
def test_refusals_name_the_cause(client, fields, words):
    with pytest.raises(triton.grpc.RpcError) as failure:
        infer_softmax(client, **fields)
    assert failure.value.code().name == "INVALID_ARGUMENT"
    assert words in failure.value.details()


def test_tokens_and_limits_hold_here_too(unpacked, tmp_path):
    token = "t" * 32
    (tmp_path / "tokens").write_text(token)
    flags = f"--token-file={tmp_path / 'tokens'}", "--max-request-bytes=1000"
    headers = {"authorization": f"Bearer {token}"}
    with (
        serving(unpacked / "bin/attnd", *flags) as addresses,
        triton.InferenceServerClient(addresses["listening"]) as client,
    ):
        assert client.infer("softmax", inputs(x=normal(1)), headers=headers).as_numpy("out") == 1
        with pytest.raises(InferenceServerException, match="UNAUTHENTICATED"):
            client.infer("softmax", inputs(x=normal(1)))
        with pytest.raises(InferenceServerException, match="--max-request-bytes"):
            client.infer("softmax", inputs(x=normal(251)), headers=headers)
