"""The calls that both clients offer."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

from attnd._caches import _cache, _cache_calls, _closing, _export
from attnd._caches._handle import Handle
from attnd._operations import _attention, _gated_delta, _softmax
from attnd._operations._reports import ServerInfo
from attnd._tensors import _values
from attnd._transport import _settings, _wire
from attnd._transport._connections import Connections
from attnd._transport._credentials import FilePath, Tls
from attnd._transport._waiting import Calls, Waiter


class ClientCalls(Calls):
    def __init__(
        self,
        address: str | Sequence[str] | None = None,
        *,
        connections: int = 8,
        tls: Tls | bool | None = None,
        token: str | None = None,
        token_file: FilePath | None = None,
        attempts: int | None = None,
        timeout: float | None = None,
        shared_memory: FilePath | None = None,
    ) -> None:
        """Nothing connects until the first call.

        Args:
            address: HOST:PORT, or several, in a list or with commas. Calls go to each of them, or
                to each address of the one host, in turn. Default: $ATTND_ADDRESS, or else
                127.0.0.1:50051.
            connections: The most TCP connections to a server. Overlapping calls spread over them.
            tls: True is Tls(). Default: $ATTND_CLIENT_TLS and $ATTND_CLIENT_TLS_*, or else False.
            token, token_file: A bearer token, "" for none, or a file that holds one. Default:
                $ATTND_CLIENT_TOKEN or $ATTND_CLIENT_TOKEN_FILE.
            attempts: How often a call may be sent while the server is unavailable or full.
                Default: $ATTND_CLIENT_ATTEMPTS, or else 12, which span about 2 s.
            timeout: Seconds for each call that has no timeout of its own, retries included.
                Default: $ATTND_CLIENT_TIMEOUT, or else no limit.
            shared_memory: The --shared-memory-socket of the server at `address`, on this host, or
                "" for none. Calls then go through shared memory. Default: that of attnd.serve()
                if the address is its server's, or else $ATTND_CLIENT_SHARED_MEMORY.
        """
        settings = _settings.Settings(locals())
        self.address = settings.address
        self._timeout = settings.timeout
        self._connections = Connections(settings)

    def attention(
        self,
        q: Any,
        k: Any = None,
        v: Any = None,
        *,
        caches: Sequence[_cache.CacheCalls[Any]] | None = None,
        layer: int = 0,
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
        value_size: int | None = None,
        return_lse: bool = False,
        verify: bool = False,
        return_report: bool = False,
        timeout: float | None = None,
    ) -> Any:
        """Computes softmax(scale * q k^T + mask) v for a batch of sequences.

        Args:
            q, k, v: Lists of [L, H, D] tensors, packed [T, H, D] tensors, or padded 4-D ones; in
                float32, float16 or bfloat16; from NumPy, PyTorch or any DLPack library. k and v
                may have fewer heads than q, and v its own head size.
            caches: One for each sequence, all of one server. Each sequence's k and v are appended
                to its cache, and its queries attend to the whole layer, whose length is then Lk.
                With k and v left out, nothing is appended.
            layer: The layer of the caches.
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
            value_size: In place of v, for latent attention: each value is the first so many
                elements of its key. A cache then stores each token once.
            return_lse: Also returns each row's log-sum-exp, in float32.
            verify: Has the server check the result against float64. The outcome is in the report;
                without `return_report`, a failure raises VerificationFailed.
            return_report: Also returns a Report: device, kernel, batch size and times.
            timeout: Seconds to wait for the server. Default: the client's.

        Returns:
            `out`, in q's form, kind, dtype and layout; or a tuple of `out`, then `lse` and the
            report as asked for.

        Raises:
            attnd.Error: A subclass of it, with the gRPC status in `code`.
        """
        return self._run(partial(self._compute, _attention.prepare, locals()), timeout)

    def softmax(
        self,
        x: Any,
        *,
        mask: Any = None,
        scale: float = 1.0,
        max_bias: float | None = None,
        sinks: Any = None,
        axis: int = -1,
        verify: bool = False,
        return_report: bool = False,
        timeout: float | None = None,
    ) -> Any:
        """Computes softmax(scale * x + mask) along one axis. A line with nothing visible is 0.

        Args:
            x: The last 1 to 4 axes of [B, H, rows, cols], in float32, float16 or bfloat16.
            mask: Bool (False hides an element) or float (added), broadcastable to x. Its batch and
                head axes may be any divisor of x's, and are read as mask[b % Bm, h % Hm].
            scale: The factor on x.
            max_bias: ggml's ALiBi, which scales a float mask by head.
            sinks: For each head, one more score in every line, which is not returned.
            axis: The axis of x that sums to 1.
            verify, return_report, timeout: As for `attention`.

        Returns:
            A tensor of x's kind, dtype and shape; or a tuple of it and the report.
        """
        arguments = locals()
        return self._run(lambda waiter: self._send(waiter, _softmax.prepare(arguments)), timeout)

    def gated_delta(
        self,
        q: Any,
        k: Any,
        v: Any,
        g: Any,
        beta: Any,
        *,
        caches: Sequence[_cache.CacheCalls[Any]] | None = None,
        layer: int = 0,
        layout: Literal["bhld", "blhd"] | None = None,
        lens: Any = None,
        initial_state: Any = None,
        scale: float | None = None,
        l2norm: bool = False,
        token_mask: Any = None,
        delta: bool = True,
        verify: bool = False,
        return_report: bool = False,
        timeout: float | None = None,
    ) -> Any:
        """Runs the gated delta rule over a batch of sequences. For each head and token:

            S = exp(g) S;   u = beta (v - S^T k);   S = S + k u^T;   out = scale S^T q

        Args:
            q, k, v: In any form that `attention` takes, all with the same tokens. The state has Hs
                heads, the more of k's and v's, and `out` the more of Hs and q's.
            g: The logarithm of the decay, so at most 0; None for 0. In q's form and layout with Hs
                heads or 1, and a last axis of Dk only for a gate per channel. Any float dtype.
            beta: Like a g per head; None for 1.
            caches: One for each sequence, all of one server. Each sequence starts from its cache's
                state, or from 0 in a new layer, and leaves its final state there.
            layer: The layer of the caches.
            layout: The axes of 4-D tensors, which are never guessed.
            lens: Each sequence's valid rows. Default: one sequence if packed, whole rows if padded.
            initial_state: [sequences, Hs, Dk, Dv] in any float dtype, or a list of each sequence's
                state or None. Default: 0.
            scale: Default: 1 / sqrt(Dk).
            l2norm: First scales each head of q and k to length 1.
            token_mask: Bool: a list of [L], packed [T], or padded [B, L]. A False token leaves the
                state as it is and outputs 0.
            delta: False makes u = beta v, which is gated linear attention.
            verify, return_report, timeout: As for `attention`.

        Returns:
            `out`, in q's form, kind, dtype and layout; `state`, one float32 [sequences, Hs, Dk, Dv]
            tensor of q's kind, which can be the next call's `initial_state`; and the report if
            asked for. With `caches` there is no `state`.
        """
        return self._run(partial(self._compute, _gated_delta.prepare, locals()), timeout)

    async def _send(self, waiter: Waiter, prepared: _wire.Prepared) -> Any:
        return prepared.finish(await self._connections.call(waiter, prepared.request))

    async def _close(self, waiter: Waiter) -> None:
        await _closing.close_client(waiter, self._connections)

    async def _compute(
        self, prepare: Callable[..., _wire.Prepared], given: dict[str, Any], waiter: Waiter
    ) -> Any:
        caches = given["caches"]
        if caches is not None and (not _values.is_sequence(caches) or caches):
            return await _cache.step(self._connections, prepare, given, waiter)
        if (layer := _values.layer(given["layer"])) and caches is None:
            raise _values.refusal("layer", layer, "left out, as the call has no caches")
        return await self._send(waiter, prepare(given, None if caches is None else 0))

    async def _info(self, waiter: Waiter) -> ServerInfo:
        return await _cache_calls.server_info(waiter, self._connections.own)

    async def _open(self, exported: Any, options: dict[str, Any], waiter: Waiter) -> Handle:
        if exported is None:
            return await _cache_calls.open_cache(waiter, self._connections, options)
        return await _export.load(waiter, self._connections, exported, options)
