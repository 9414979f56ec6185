"""Messages and calls that the client library would refuse to make."""

from collections.abc import Iterable
from math import prod
from typing import Any

import grpc

from attnd.v1 import attention_pb2, attnd_pb2, tensor_pb2


def connect(address: str) -> grpc.Channel:
    options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
    return grpc.insecure_channel(address, options)


def zeros(*shape: int, data: bool = True) -> tensor_pb2.Tensor:
    """Of bfloat16."""
    tensor = tensor_pb2.Tensor(dtype=tensor_pb2.DTYPE_BFLOAT16, shape=shape)
    if data:
        tensor.data = bytes(2 * prod(shape))
    return tensor


def self_attention(*shape: int, data: bool = True, **fields: Any) -> attention_pb2.AttentionRequest:
    tensor = zeros(*shape, data=data)
    return attention_pb2.AttentionRequest(q=tensor, k=tensor, v=tensor, **fields)


def chunked_header(request: attention_pb2.AttentionRequest) -> bytes:
    return attnd_pb2.ChunkedRequest(header=attnd_pb2.Call(attention=request)).SerializeToString()


def start(
    channel: grpc.Channel, method: str, messages: Iterable[bytes], timeout: float = 60
) -> Any:
    """Any method, as a stream whose replies are read only if it is iterated."""
    call: Any = channel.stream_stream(f"/attnd.v1.Attnd/{method}")
    return call(iter(messages), timeout=timeout)
