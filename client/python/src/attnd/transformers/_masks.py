"""The mask interface: the usual patterns become the server's options, and not [Lq, Lk] arrays."""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from transformers import masking_utils

from attnd.transformers import _models
from attnd.transformers._placeholder import Placeholder


class Pattern(Placeholder):
    """A [B, 1, Lq, Lk] mask that is built only if the model itself computes with it."""

    # Client.attention's causal, window and q_offset.
    options: dict[str, Any]
    # [B, 1, 1, Lk], or None if no key is padding. On the CPU, so that no layer waits for a GPU.
    real_keys: torch.Tensor | None
    build: Callable[[], torch.Tensor]
    # The mask of which this is some rows, and those rows.
    part_of: "tuple[Pattern, slice] | None" = None
    _built: torch.Tensor | None = None

    def is_built(self) -> bool:
        """From then on its contents are the mask, as the model may write to them."""
        return self.part_of[0].is_built() if self.part_of else self._built is not None

    def contents(self) -> torch.Tensor:
        if self.part_of:
            return self.part_of[0].contents()[:, :, self.part_of[1]]
        if self._built is None:
            self._built = self.build().clone()
        return self._built

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __getitem__(self, index: Any) -> torch.Tensor:
        """Consecutive rows are a pattern too. Gemma 4's last layers take the last queries alone."""
        slices = type(index) is tuple and [type(x) for x in index] == [slice] * 4
        if not slices or index[2].step or any(index[axis] != slice(None) for axis in (0, 1, 3)):
            return super().__getitem__(index)
        batch, _, queries, keys = self.shape
        rows = range(queries)[index[2]]
        part = Pattern.shaped((batch, 1, len(rows), keys), self.dtype, self.device)
        part.options = self.options | {"q_offset": self.options["q_offset"] + rows.start}
        part.real_keys, part.part_of = self.real_keys, (self, index[2])
        return part


@torch.compiler.disable  # type: ignore[untyped-decorator]
def build(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | torch.Tensor = 0,
    kv_offset: int | torch.Tensor = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: torch.Tensor | None = None,
    local_size: int | None = None,
    use_vmap: bool = False,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    config: object = None,
    **unused: Any,
) -> torch.Tensor:
    """Never None, which would leave it to be guessed whether the layer is causal."""
    # Eager attention gives a padding query the mean of all values, by a mask that hides none.
    as_eager = attention_mask is not None and q_length > 1 and _models.reads_its_padding(config)
    as_bool = _models.takes_bool_masks(type(config).__module__) and not as_eager
    # A static cache gives tensors that it goes on to change.
    q_offset, kv_offset = int(q_offset), int(kv_offset)
    _models.check_pass(config, q_offset, q_length, attention_mask)
    whole: Callable[[], Any] = functools.partial(
        masking_utils.sdpa_mask if as_bool else masking_utils.eager_mask,
        batch_size=batch_size,
        q_length=q_length,
        kv_length=kv_length,
        q_offset=q_offset,
        kv_offset=kv_offset,
        mask_function=mask_function,
        attention_mask=attention_mask,
        allow_is_causal_skip=False,
        allow_is_bidirectional_skip=False,
        use_vmap=use_vmap,
        dtype=dtype,
        device=device,
    )
    options = _as_options(mask_function, local_size)
    if options is None or as_eager or (attention_mask is not None and attention_mask.ndim != 2):
        mask: torch.Tensor = whole()
        return mask
    shape = (batch_size, 1, q_length, kv_length)
    pattern = Pattern.shaped(shape, torch.bool if as_bool else dtype, device)
    pattern.options = options | {"q_offset": q_offset - kv_offset}
    pattern.real_keys = _real_keys(attention_mask, batch_size, kv_offset, kv_length)
    pattern.build = whole
    return pattern


def _real_keys(
    padding: torch.Tensor | None, batch: int, first: int, count: int
) -> torch.Tensor | None:
    if padding is None:
        return None
    real = padding[:batch, first : first + count].to("cpu", torch.bool)
    # Slots of a static cache that are still empty lie past the end of the mask.
    real = torch.nn.functional.pad(real, (0, count - real.shape[1]))
    return None if real.all() else real[:, None, None, :]


def _as_options(function: Callable[..., Any], reach: int | None) -> dict[str, Any] | None:
    if function is masking_utils.causal_mask_function:
        return {"causal": True}
    if function is masking_utils.bidirectional_mask_function:
        return {}
    if reach and _same(function, masking_utils.sliding_window_causal_mask_function(reach)):
        return {"causal": True, "window": (reach - 1, 0)}
    if reach and _same(function, masking_utils.sliding_window_bidirectional_mask_function(reach)):
        return {"window": (reach, reach)}
    return None


def _same(given: Any, known: Any) -> bool:
    """Whether two closures have the same code over the same values. Overlays and chunks differ."""
    if type(given) is not type(known):
        return False
    if isinstance(known, tuple):
        return len(given) == len(known) and all(map(_same, given, known))
    if isinstance(known, FunctionType):
        cells = (tuple(c.cell_contents for c in f.__closure__ or ()) for f in (given, known))
        return given.__code__ is known.__code__ and _same(*cells)
    return bool(given == known)
