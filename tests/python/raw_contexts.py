"""Saved contexts through plain gRPC. A cache's bytes follow from its tokens."""

import contextlib
import re

import numpy as np
import pytest
from support import Server
from wire import call, connect

from attnd.v1 import cache_pb2, context_pb2, tensor_pb2

DTYPES = {0: tensor_pb2.DTYPE_FLOAT32, 1: tensor_pb2.DTYPE_FLOAT16, 2: tensor_pb2.DTYPE_BFLOAT16}
STATE_LAYER = 7


def rows(ids, layer, size):
    """[tokens, 2, size] of finite numbers, in the layer's dtype."""
    counts = np.array(ids, int)[:, None] * 31 + np.arange(2 * size) * 7 + layer + size
    bits = (counts % 0x3000).astype("<u4" if layer == 0 else "<u2")
    data = (bits << 16 | bits if layer == 0 else bits).tobytes()
    return tensor_pb2.Tensor(dtype=DTYPES[layer], shape=[len(ids), 2, size], data=data)


def state(ids):
    data = (np.arange(30, dtype="<f4") + sum(ids)).tobytes()
    return tensor_pb2.Tensor(dtype=tensor_pb2.DTYPE_FLOAT32, shape=[1, 2, 3, 5], data=data)


class RefusedError(Exception):
    """Its text starts with the status."""


def refused(code, words=""):
    return pytest.raises(RefusedError, match=f"^{code}: .*{re.escape(words)}")


@contextlib.contextmanager
def allowing(code):
    try:
        yield
    except RefusedError as failure:
        if not str(failure).startswith(f"{code}: "):
            raise


class Caller:
    def __init__(self, server, channel, token=None):
        self.server, self.channel, self.token = server, channel, token

    def showing(self, token):
        return Caller(self.server, self.channel, token)

    def __call__(self, method, request=None):
        reply, done = call(self.channel, method, request, self.token)
        if reply is None:
            raise RefusedError(f"{done.code().name}: {done.details()}")
        return reply

    def describe(self, cache):
        return self("DescribeCache", cache_pb2.CacheRequest(id=cache))

    def close(self, cache):
        self("CloseCache", cache_pb2.CacheRequest(id=cache))

    def write(self, cache, layer, **fields):
        change = self.describe(cache).change + 1
        caches = cache_pb2.Caches(ids=cache, changes=[change], layer=layer)
        self("WriteCache", cache_pb2.WriteCacheRequest(caches=caches, **fields))

    def append(self, cache, ids):
        for layer in DTYPES:
            self.write(cache, layer, k=rows(ids, layer, 3), v=rows(ids, layer, 2))

    def make(self, ids, hybrid=False, **keep):
        cache = self("OpenCache", cache_pb2.OpenCacheRequest(**keep)).id
        self.append(cache, ids)
        if hybrid:
            self.write(cache, STATE_LAYER, state=state(ids), lens=[len(ids)])
        return cache

    def save(self, cache, name, **fields):
        return self("SaveContext", context_pb2.SaveContextRequest(cache=cache, name=name, **fields))

    def save_new(self, name, ids, hybrid=False, **fields):
        cache = self.make(ids, hybrid)
        try:
            return self.save(cache, name, tokens=ids, model="m", **fields)
        finally:
            self.close(cache)

    def open(self, name):
        return self("OpenContext", context_pb2.OpenContextRequest(name=name))

    def open_prefix(self, ids, model="m", **fields):
        return self("OpenPrefix", context_pb2.OpenPrefixRequest(model=model, tokens=ids, **fields))

    def delete(self, name):
        self("DeleteContext", context_pb2.DeleteContextRequest(name=name))

    def names(self):
        return [context.name for context in self("ListContexts").contexts]

    def assert_holds(self, cache, ids):
        layers = self.describe(cache).layers
        assert len(layers) >= len(DTYPES)
        for info in layers:
            caches = cache_pb2.Caches(ids=cache, layer=info.layer)
            read = self("ReadCache", cache_pb2.ReadCacheRequest(caches=caches))
            assert info.length == len(ids)
            if info.recurrent:
                assert read.state == state(ids)
            else:
                assert read.k == rows(ids[info.first_kept :], info.layer, 3)
                assert read.v == rows(ids[info.first_kept :], info.layer, 2)


@contextlib.contextmanager
def calling(*flags, **options):
    with Server(*flags, **options) as server:
        address = server.address.replace("0.0.0.0", "127.0.0.1")
        with connect(address) as channel:
            yield Caller(server, channel)
