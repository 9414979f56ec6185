"""A caller with only generated stubs repeats a change, as cache.proto tells it to."""

import grpc
import numpy as np
import pytest
from support import assert_same, qkv
from wire import call, connect, stream

from attnd.v1 import attention_pb2, attnd_pb2, cache_pb2, tensor_pb2

# Its reply has 6 MB, past both gRPC's default limit and what the server keeps.
Q, K, V = qkv(3000, 8, 64)


def step(cache, with_data=True):
    def tensor(array):
        data = array.tobytes() if with_data else None
        return tensor_pb2.Tensor(dtype=tensor_pb2.DTYPE_FLOAT32, shape=array.shape, data=data)

    caches = cache_pb2.Caches(ids=cache, changes=[1])
    return attention_pb2.AttentionRequest(
        q=tensor(Q), k=tensor(K), v=tensor(V), causal=True, caches=caches
    )


def with_a_higher_limit(address, cache):
    with grpc.insecure_channel(address, [("grpc.max_receive_message_length", 64 << 20)]) as channel:
        return call(channel, "Attention", step(cache))[0].out.data


def in_chunks(address, cache):
    messages = [attnd_pb2.ChunkedRequest(header={"attention": step(cache, with_data=False)})]
    messages += [attnd_pb2.ChunkedRequest(chunk=array.tobytes()) for array in (Q, K, V)]
    with connect(address) as channel:
        replies = stream(channel, "Chunked", messages)
        return b"".join(attnd_pb2.ChunkedReply.FromString(reply).chunk for reply in replies)


@pytest.mark.parametrize("repeat", [with_a_higher_limit, in_chunks])
def test_a_reply_past_the_channels_limit_is_got_by_repeating_the_change(server, cache, repeat):
    with connect(server.address) as channel:
        named = cache_pb2.CacheRequest(id=call(channel, "OpenCache")[0].id)
        assert call(channel, "Attention", step(named.id))[1].code().name == "RESOURCE_EXHAUSTED"
        assert call(channel, "DescribeCache", named)[0].change == 1

        out = np.frombuffer(repeat(server.address, named.id), np.float32).reshape(Q.shape)
        assert_same(out.copy(), cache.attention(Q, K, V, causal=True))
        assert call(channel, "DescribeCache", named)[0].layers[0].length == 3000
        call(channel, "CloseCache", named)
