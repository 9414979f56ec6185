"""Which RPC carries a request, by its size: a step on a stream, one message, chunks or Split."""

import time
from collections.abc import Iterator
from functools import partial

from attnd._tensors import _payload
from attnd._transport import _replies, _wire
from attnd._transport._channels import SERVICE
from attnd._transport._rpc import Exchange, Transport
from attnd._transport._split import SplitCall
from attnd.v1 import attnd_pb2

_METHOD_BY_REQUEST = {method.input_type: method.name for method in SERVICE.methods}

# A stream costs a thread and a few more messages, which pays once there are chunks to overlap.
_MAX_UNARY_BYTES = 2 << 20
# A step's reply is sized by its worst case, which is several times what most turn out to be.
_MAX_STEP_REPLY_BYTES = 16 << 20
# A call is split once two streams would each carry this much.
_MIN_SHARE_BYTES = 4 << 20
# Four connections carry more than grpcio can copy under the GIL, and more only contend for that.
_MAX_SHARES = 4


def quickest(
    request: _wire.Request, transport: Transport, wants_healthy: bool
) -> Exchange[_wire.Reply]:
    """It may raise NotSent or StreamLost, and the `plain` exchange may then still work."""
    header = request.header
    if request.caches and _fits_step(header):
        results = _replies.Results(request)
        read = partial(_replies.decode_step, request, results, transport.address)
        return Exchange("Steps", _wire.encode_step(request), read, meanwhile=results.expect)
    # A step's reply_bytes may be far too many, and an export makes several reads at once anyway.
    shares = max(header.size, header.reply_bytes * (not request.caches)) // _MIN_SHARE_BYTES
    if shares < 2:
        return plain(request, wants_healthy)
    if wants_healthy or "," in transport.address or time.monotonic() < transport.scatters_until:
        shares = 1
    first, blocks = _chunked_header(request), _payload.blocks(request.parts)
    make = partial(SplitCall, request, first, blocks, transport.address)
    split = make, min(shares, transport.settings.connections, _MAX_SHARES)
    size = header.size + header.reply_bytes
    return Exchange("Split", b"", lambda reply: reply, size, wants_healthy, split=split)


def plain(request: _wire.Request, wants_healthy: bool) -> Exchange[_wire.Reply]:
    """One RPC, which depends on no other."""
    header = request.header
    size = header.size + header.reply_bytes
    is_small = max(header.size, header.reply_bytes) <= _MAX_UNARY_BYTES
    if is_small or (request.caches and _fits_step(header)):
        method, message = _METHOD_BY_REQUEST[header.descriptor], _wire.encode_whole(request)
        return Exchange(
            method, message, partial(_replies.decode_whole, request), size, wants_healthy
        )
    first, blocks = _chunked_header(request), _payload.blocks(request.parts)
    read = partial(_replies.decode_chunks, request)
    if not blocks:
        return Exchange("Download", first, read, size, wants_healthy)

    def messages() -> Iterator[bytes]:
        yield first
        yield from _wire.encode_chunks(blocks, 0, header.payload_bytes)

    return Exchange("Chunked", messages, read, size, wants_healthy)


def _fits_step(header: _wire.Header) -> bool:
    return header.size <= _MAX_UNARY_BYTES and header.reply_bytes <= _MAX_STEP_REPLY_BYTES


def _chunked_header(request: _wire.Request) -> bytes:
    return _wire.framed(attnd_pb2.ChunkedRequest.HEADER_FIELD_NUMBER, request.encode_call())
