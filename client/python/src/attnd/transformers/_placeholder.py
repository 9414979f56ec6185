"""Tensors with a shape and no data, which carry something else through a model to its attention."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch

_DESCRIBING = {"dim", "ndim", "numel", "shape", "size"}
_DESCRIBING |= {"device", "dtype", "is_cuda", "requires_grad"}


class Placeholder(torch.Tensor):
    """Has four axes. Any use but reading its metadata or passing it on makes `contents()`.

    Even its shape comes through __torch_function__, which is slow, so a step does not ask for it.
    """

    def __init_subclass__(cls) -> None:
        # torch.compile would ask for their strides, and give its graphs the data that they lack.
        torch._dynamo.config.nontraceable_tensor_subclasses.add(cls)

    @classmethod
    def shaped(cls, shape: Sequence[int], dtype: torch.dtype, device: torch.device | str) -> Self:
        return torch.empty_strided(shape, (0,) * 4, dtype=dtype, device=device).as_subclass(cls)

    def contents(self) -> torch.Tensor:
        raise NotImplementedError

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{type(self).__name__}({list(self.shape)}, {self.dtype})"

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        # An attribute is read through its descriptor's __get__.
        name = getattr(getattr(func, "__self__", func), "__name__", "") or func.__name__
        if name in _DESCRIBING:
            return super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        if name in ("contiguous", "to") and isinstance(args[0], cls):
            sample = torch.empty(0, dtype=args[0].dtype, device=args[0].device)
            if func(sample, *args[1:], **kwargs) is sample:
                return args[0]
        return func(*_materialized(args), **{key: _materialized(x) for key, x in kwargs.items()})


def _materialized(argument: Any) -> Any:
    if type(argument) in (list, tuple):
        return type(argument)(map(_materialized, argument))
    return argument.contents() if isinstance(argument, Placeholder) else argument
