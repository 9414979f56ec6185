# For editors and type checkers: what each call returns, which depends on its arguments.
# T is q's type, a tensor or a list of them. A flag that is not a literal True makes the result Any.

from collections.abc import Sequence
from typing import Any, Generic, Literal, Never, TypeAlias, TypedDict, TypeVar, Unpack, overload

from attnd._caches._cache import CacheCalls
from attnd._operations._reports import Report

T = TypeVar("T")
# What `caches` may be, which for a cache's own call is nothing.
C = TypeVar("C")
Caches: TypeAlias = Sequence[CacheCalls[Any]]
Yes: TypeAlias = Literal[True]

class _Call(TypedDict, total=False):
    verify: bool
    timeout: float | None

class _Scores(_Call, total=False):
    mask: Any
    max_bias: float | None
    sinks: Any

class _Softmax(_Scores, total=False):
    scale: float
    axis: int

class _Batch(_Call, total=False):
    layer: int
    layout: Literal["bhld", "blhd"] | None
    scale: float | None

class _Attention(_Batch, _Scores, Generic[C], total=False):
    caches: C
    q_lens: Any
    kv_lens: Any
    causal: bool
    q_offset: Any
    window: Sequence[int | None] | None
    softcap: float | None
    alibi_slopes: Any
    value_size: int | None

class _GatedDelta(_Batch, total=False):
    lens: Any
    l2norm: bool
    token_mask: Any
    delta: bool

class _Stateless(_GatedDelta, total=False):
    initial_state: Any

# fmt: off
class Attends(Generic[C]):
    @overload
    def attention(self, q: T, k: Any = ..., v: Any = ...,
        **options: Unpack[_Attention[C]]) -> T: ...
    @overload
    def attention(self, q: T, k: Any = ..., v: Any = ...,
        *, return_lse: Yes, **options: Unpack[_Attention[C]]) -> tuple[T, T]: ...
    @overload
    def attention(self, q: T, k: Any = ..., v: Any = ...,
        *, return_report: Yes, **options: Unpack[_Attention[C]]) -> tuple[T, Report]: ...
    @overload
    def attention(self, q: T, k: Any = ..., v: Any = ..., *, return_lse: Yes, return_report: Yes,
        **options: Unpack[_Attention[C]]) -> tuple[T, T, Report]: ...
    @overload
    def attention(self, q: T, k: Any = ..., v: Any = ..., *, return_lse: bool = ...,
        return_report: bool = ..., **options: Unpack[_Attention[C]]) -> Any: ...

class Cache(Attends[Never]):
    @overload
    def gated_delta(self, q: T, k: Any, v: Any, g: Any, beta: Any,
        **options: Unpack[_GatedDelta]) -> T: ...
    @overload
    def gated_delta(self, q: T, k: Any, v: Any, g: Any, beta: Any,
        *, return_report: Yes, **options: Unpack[_GatedDelta]) -> tuple[T, Report]: ...
    @overload
    def gated_delta(self, q: T, k: Any, v: Any, g: Any, beta: Any,
        *, return_report: bool = ..., **options: Unpack[_GatedDelta]) -> Any: ...

class Client(Attends[Caches | None]):
    @overload
    def softmax(self, x: T, **options: Unpack[_Softmax]) -> T: ...
    @overload
    def softmax(self, x: T,
        *, return_report: Yes, **options: Unpack[_Softmax]) -> tuple[T, Report]: ...
    @overload
    def softmax(self, x: T, *, return_report: bool = ..., **options: Unpack[_Softmax]) -> Any: ...

    @overload
    def gated_delta(self, q: T, k: Any, v: Any, g: Any, beta: Any,
        **options: Unpack[_Stateless]) -> tuple[T, Any]: ...
    @overload
    def gated_delta(self, q: T, k: Any, v: Any, g: Any, beta: Any,
        *, caches: Caches, **options: Unpack[_Stateless]) -> T: ...
    @overload
    def gated_delta(self, q: T, k: Any, v: Any, g: Any, beta: Any,
        *, return_report: Yes, **options: Unpack[_Stateless]) -> tuple[T, Any, Report]: ...
    @overload
    def gated_delta(self, q: T, k: Any, v: Any, g: Any, beta: Any, *, caches: Caches,
        return_report: Yes, **options: Unpack[_Stateless]) -> tuple[T, Report]: ...
    @overload
    def gated_delta(self, q: T, k: Any, v: Any, g: Any, beta: Any, *, caches: Caches | None = ...,
        return_report: bool = ..., **options: Unpack[_Stateless]) -> Any: ...

class AioAttends(Generic[C]):
    @overload
    async def attention(self, q: T, k: Any = ..., v: Any = ...,
        **options: Unpack[_Attention[C]]) -> T: ...
    @overload
    async def attention(self, q: T, k: Any = ..., v: Any = ...,
        *, return_lse: Yes, **options: Unpack[_Attention[C]]) -> tuple[T, T]: ...
    @overload
    async def attention(self, q: T, k: Any = ..., v: Any = ...,
        *, return_report: Yes, **options: Unpack[_Attention[C]]) -> tuple[T, Report]: ...
    @overload
    async def attention(self, q: T, k: Any = ..., v: Any = ..., *, return_lse: Yes,
        return_report: Yes, **options: Unpack[_Attention[C]]) -> tuple[T, T, Report]: ...
    @overload
    async def attention(self, q: T, k: Any = ..., v: Any = ..., *, return_lse: bool = ...,
        return_report: bool = ..., **options: Unpack[_Attention[C]]) -> Any: ...

class AioCache(AioAttends[Never]):
    @overload
    async def gated_delta(self, q: T, k: Any, v: Any, g: Any, beta: Any,
        **options: Unpack[_GatedDelta]) -> T: ...
    @overload
    async def gated_delta(self, q: T, k: Any, v: Any, g: Any, beta: Any,
        *, return_report: Yes, **options: Unpack[_GatedDelta]) -> tuple[T, Report]: ...
    @overload
    async def gated_delta(self, q: T, k: Any, v: Any, g: Any, beta: Any,
        *, return_report: bool = ..., **options: Unpack[_GatedDelta]) -> Any: ...

class AioClient(AioAttends[Caches | None]):
    @overload
    async def softmax(self, x: T, **options: Unpack[_Softmax]) -> T: ...
    @overload
    async def softmax(self, x: T,
        *, return_report: Yes, **options: Unpack[_Softmax]) -> tuple[T, Report]: ...
    @overload
    async def softmax(self, x: T,
        *, return_report: bool = ..., **options: Unpack[_Softmax]) -> Any: ...

    @overload
    async def gated_delta(self, q: T, k: Any, v: Any, g: Any, beta: Any,
        **options: Unpack[_Stateless]) -> tuple[T, Any]: ...
    @overload
    async def gated_delta(self, q: T, k: Any, v: Any, g: Any, beta: Any,
        *, caches: Caches, **options: Unpack[_Stateless]) -> T: ...
    @overload
    async def gated_delta(self, q: T, k: Any, v: Any, g: Any, beta: Any,
        *, return_report: Yes, **options: Unpack[_Stateless]) -> tuple[T, Any, Report]: ...
    @overload
    async def gated_delta(self, q: T, k: Any, v: Any, g: Any, beta: Any, *, caches: Caches,
        return_report: Yes, **options: Unpack[_Stateless]) -> tuple[T, Report]: ...
    @overload
    async def gated_delta(self, q: T, k: Any, v: Any, g: Any, beta: Any, *,
        caches: Caches | None = ..., return_report: bool = ...,
        **options: Unpack[_Stateless]) -> Any: ...
