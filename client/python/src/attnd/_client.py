"""The calls that both clients offer, and the blocking client."""

import abc
import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Generic, Literal, Self, TypeVar

from attnd import _attention, _reports, _values
from attnd._transport import Exchange, Transport
from attnd.v1 import attnd_pb2

DEFAULT_ADDRESS = "127.0.0.1:50051"

Outcome = TypeVar("Outcome")


class Operations(abc.ABC, Generic[Outcome]):
    """`Outcome` is a call's result, or a coroutine that gives it."""

    def __init__(self, address: str | None = None) -> None:
        """`address` is HOST:PORT. Default: $ATTND_ADDRESS, or else 127.0.0.1:50051.

        Nothing connects until the first call.
        """
        if address is None:
            address = os.environ.get("ATTND_ADDRESS") or DEFAULT_ADDRESS
        if not isinstance(address, str) or not address:
            raise _values.refusal("address", address, f'a string such as "{DEFAULT_ADDRESS}"')
        self.address = address
        self._transport = Transport(address)

    def attention(
        self,
        q: Any,
        k: Any,
        v: Any,
        *,
        layout: Literal["bhld", "blhd"] | None = None,
        q_lens: Any = None,
        kv_lens: Any = None,
        mask: Any = None,
        causal: bool = False,
        q_offset: Any = None,
        window: Sequence[int | None] | None = None,
        scale: float | None = None,
        softcap: float | None = None,
        alibi_slopes: Any = None,
        max_bias: float | None = None,
        sinks: Any = None,
        return_lse: bool = False,
        verify: bool = False,
        return_report: bool = False,
        timeout: float | None = None,
    ) -> Outcome:
        """Computes softmax(scale * q k^T + mask) v for a batch of sequences.

        Args:
            q, k, v: Lists of [L, H, D] tensors, packed [T, H, D] tensors, or padded 4-D ones; in
                float32, float16 or bfloat16; from NumPy, PyTorch or any DLPack library. k and v
                may have fewer heads than q, and v its own head size.
            layout: The axes of 4-D tensors, which are never guessed.
            q_lens, kv_lens: Each sequence's valid rows. Default: one sequence if packed, whole
                rows if padded.
            mask: Bool (False hides a key) or float (added to the scores). Padded: broadcastable to
                [B, H, Lq, Lk]. Otherwise a list, each item None or broadcastable to [H, Lq, Lk].
            causal: Hides the keys after each query's position.
            q_offset: The first query's position, for all sequences or for each. Default: Lk - Lq.
                0 gives PyTorch's is_causal.
            window: How far (left, right) of its position a query sees. None is no bound.
            scale: Default: 1 / sqrt(D).
            softcap: Turns each score s into softcap * tanh(s / softcap), before the mask.
            alibi_slopes: For each head, the penalty per position between query and key.
            max_bias: ggml's ALiBi, which scales a float mask by head.
            sinks: For each head, the score of one more key, whose value is 0.
            return_lse: Also returns each row's log-sum-exp, in float32.
            verify: Has the server check the result against float64. The outcome is in the report;
                without `return_report`, a failure raises VerificationFailed.
            return_report: Also returns a Report: device, kernel, batch size and times.
            timeout: Seconds to wait for the server. Default: no limit.

        Returns:
            `out`, in q's form, kind, dtype and layout; or a tuple of `out`, then `lse` and the
            report as asked for.

        Raises:
            attnd.Error: A subclass of it, with the gRPC status in `code`.
        """
        prepare = partial(
            _attention.prepare,
            q,
            k,
            v,
            layout=layout,
            q_lens=q_lens,
            kv_lens=kv_lens,
            mask=mask,
            causal=causal,
            q_offset=q_offset,
            window=window,
            scale=scale,
            softcap=softcap,
            alibi_slopes=alibi_slopes,
            max_bias=max_bias,
            sinks=sinks,
            return_lse=return_lse,
            verify=verify,
            return_report=return_report,
        )
        return self._call(prepare, timeout)

    @abc.abstractmethod
    def _call(self, prepare: Callable[[], Exchange], timeout: float | None) -> Outcome:
        """Arguments are read inside this, so that an awaited call fails only when awaited."""


def info_exchange() -> Exchange:
    return Exchange(
        "Info",
        attnd_pb2.InfoRequest().SerializeToString(),
        lambda message: _reports.server_info(attnd_pb2.InfoReply.FromString(message)),
    )


class Client(Operations[Any]):
    """A connection to an attnd server. Any number of threads may share one."""

    def info(self, *, timeout: float | None = None) -> _reports.ServerInfo:
        """The server's version, devices and limits."""
        info: _reports.ServerInfo = self._call(info_exchange, timeout)
        return info

    def close(self) -> None:
        """Drops the connection. Calls under way, and later ones, raise Cancelled."""
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _call(self, prepare: Callable[[], Exchange], timeout: float | None) -> Any:
        return self._transport.run(prepare(), _values.timeout_seconds(timeout))
