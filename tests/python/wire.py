"""The server as a caller sees it who has only gRPC and the proto files."""

import contextlib
import re
import socket
import threading
import urllib.request

import grpc
import numpy as np

from attnd.v1 import attention_pb2, attnd_pb2, cache_pb2, context_pb2, tensor_pb2

REPLIES = {
    "Attention": attention_pb2.AttentionReply,
    "CloseCache": cache_pb2.CloseCacheReply,
    "DescribeCache": cache_pb2.CacheInfo,
    "ForkCache": cache_pb2.CacheInfo,
    "Info": attnd_pb2.InfoReply,
    "ListContexts": context_pb2.ListContextsReply,
    "OpenCache": cache_pb2.CacheInfo,
    "OpenContext": context_pb2.OpenedContext,
    "OpenPrefix": context_pb2.OpenedContext,
    "ReadCache": cache_pb2.ReadCacheReply,
    "SaveContext": context_pb2.ContextInfo,
}
WITH_METRICS = ("--metrics-listen", "127.0.0.1:0")


def connect(address, credentials=None):
    """A channel with a connection of its own."""
    options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
    if credentials is None:
        return grpc.insecure_channel(address, options)
    return grpc.secure_channel(address, credentials, options)


def call(channel, method, request=None, token=None, metadata=()):
    """Gives the reply, or None, and the finished call."""
    if token is not None:
        metadata = [*metadata, ("authorization", f"Bearer {token}")]
    send = channel.unary_unary(f"/attnd.v1.Attnd/{method}")
    try:
        body = b"" if request is None else request.SerializeToString()
        reply, done = send.with_call(body, metadata=metadata, timeout=60)
    except grpc.RpcError as failure:
        return None, failure
    return REPLIES[method].FromString(reply) if method in REPLIES else reply, done


def status(*arguments, **options):
    return call(*arguments, **options)[1].code().name


def stream(channel, method, messages, metadata=()):
    """Reads nothing until it is iterated."""
    send = channel.stream_stream(f"/attnd.v1.Attnd/{method}")
    bodies = (x if isinstance(x, bytes) else x.SerializeToString() for x in messages)
    return send(bodies, metadata=metadata, timeout=60)


def ones(*shape):
    data = np.ones(shape, np.float32).tobytes()
    return tensor_pb2.Tensor(dtype=tensor_pb2.DTYPE_FLOAT32, shape=shape, data=data)


def attention(queries=1, keys=1, size=1, **fields):
    """Its output is `queries` by `size` ones."""
    q, k, v = ones(queries, 1, 1), ones(keys, 1, 1), ones(keys, 1, size)
    return attention_pb2.AttentionRequest(q=q, k=k, v=v, **fields)


def host_and_port(address):
    host, port = address.rsplit(":", 1)
    return host, int(port)


def port_of(server, name):
    return re.search(rf"^{name} on (\S+)", server.output, re.MULTILINE)[1]


def scrape(server):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://{port_of(server, 'metrics')}/metrics") as page:
        return page.read().decode()


def metrics(server):
    """By series, less the `attnd_` that each name starts with."""
    lines = re.findall(r"^attnd_(\S+) (\S+)$", scrape(server), re.MULTILINE)
    return {series: float(value) for series, value in lines}


class Tap:
    """Carries one connection to a server, but drops messages' bytes past the first `upstream`.

    Once it is frozen it carries nothing, and keeps both sockets open, as a stopped process would.
    """

    def __init__(self, target, upstream=float("inf")):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._sockets = [self._listener]
        self.frozen = False
        threading.Thread(
            target=self._run, args=(host_and_port(target), upstream), daemon=True
        ).start()

    def _run(self, target, upstream):
        near = self._listener.accept()[0]
        self._listener.close()
        far = socket.create_connection(target)
        self._sockets += [near, far]
        down = iter(lambda: far.recv(1 << 14), b"")
        threading.Thread(target=self._carry, args=(down, near), daemon=True).start()
        self._carry(self._frames(near, upstream), far)

    @staticmethod
    def _frames(source, most):
        """HTTP/2's preface and frames. Pings are still answered when DATA frames have stopped."""
        yield source.recv(24, socket.MSG_WAITALL)
        while len(header := source.recv(9, socket.MSG_WAITALL)) == 9:
            length, is_data = int.from_bytes(header[:3]), header[3] == 0
            body = source.recv(length, socket.MSG_WAITALL) if length else b""
            if not is_data or length <= most:
                yield header + body
            elif most > 0:
                # With no flags, so that it does not end the stream.
                yield most.to_bytes(3) + b"\0\0" + header[5:] + body[:most]
            if is_data:
                most -= length

    def _carry(self, pieces, sink):
        with contextlib.suppress(OSError):
            for piece in pieces:
                if self.frozen:
                    return
                sink.sendall(piece)
        if not self.frozen:
            with contextlib.suppress(OSError):
                sink.shutdown(socket.SHUT_RDWR)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for each in self._sockets:
            # Closing alone would wait for the thread that is reading it.
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()
