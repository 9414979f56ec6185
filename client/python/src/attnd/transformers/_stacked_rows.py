"""The rows of several caches, which step in one call to each of their servers."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from attnd._client import Cache, Client
from attnd.transformers import _models, _server
from attnd.transformers._rows import Operation, Rows, Span


class StackedRows(Rows):
    """Lasts for one pass, and holds no cache itself. Its lengths are those that the model sees."""

    def __init__(self, members: Sequence[Rows], held: list[int], real: Tensor, model: str) -> None:
        super().__init__({}, 0, {})
        self.transaction = members[0].transaction
        self._members, self._real, self._model = members, real, model
        self._added: list[int] = real.sum(dim=1).tolist()
        self.padded = min(self._added) < real.shape[1]
        # Whether a token has the same position in its cache as in the batch.
        self.aligned = not self.padded and len(set(held)) == 1
        self.stepped: dict[int, Span] = {}
        self._before = Span(0, max(held))

    def in_pass(self) -> bool:
        self.check_usable()
        return self._members[0].transaction is self.transaction

    def check_usable(self) -> None:
        """The other caches are checked as they step."""
        self._members[0].check_usable()

    def add_layer(self, like: int) -> int:
        _models.refuse_stack(self._model, "adds layers to its cache")

    def span(self, layer: int) -> Span:
        return self.stepped.get(layer, self._before)

    def step(
        self,
        layer: int,
        tokens: int,
        operation: Operation,
        tensors: Sequence[Any],
        options: Mapping[str, Any],
    ) -> Tensor:
        if options.get("mask") is not None or "q_offset" in options:
            _models.refuse_stack(self._model, "has a mask that is neither causal nor a window")
        queries, columns = tensors[0].shape[1], self._real.shape[1]
        if not queries == tokens == columns and (tokens or queries > columns):
            _models.refuse_stack(self._model, "attends to other tokens than those of its input")
        begun = [
            rows.begin_step(layer, tokens and added, operation, 1)
            for rows, added in zip(self._members, self._added, strict=True)
        ]
        # The caches of one call need the same server and bits.
        calls: dict[tuple[Client, Hashable], list[int]] = {}
        for i, (client, _) in enumerate(begun):
            if self._added[i]:
                alike = _server.server_of(self._row(i)), *self._members[i].bits.values()
                calls.setdefault((client, alike), []).append(i)
        out: Tensor
        if len(calls) == 1 and not self.padded:
            caches = [self._row(i) for i in range(len(begun))]
            out = getattr(begun[0][0], operation)(*tensors, caches=caches, layer=layer, **options)
        else:
            out = self._step_packed(calls, layer, operation, tensors, options)
        for rows, (_, after) in zip(self._members, begun, strict=True):
            rows.end_step(layer, after)
        self.stepped[layer] = Span(0, self.span(layer).length + tokens)
        return out

    def _step_packed(
        self,
        calls: Mapping[tuple[Client, Hashable], list[int]],
        layer: int,
        operation: Operation,
        tensors: Sequence[Any],
        options: Mapping[str, Any],
    ) -> Tensor:
        """Sends only real tokens. Padding gets 0."""
        # A layer that borrows another's keys may have only the last queries.
        real = self._real[:, -tensors[0].shape[1] :]
        places, parts = [], []
        for (client, _), chosen in calls.items():
            rows, columns = real[chosen].nonzero().T
            place = torch.tensor(chosen)[rows], columns
            lengths = real[chosen].sum(dim=1).tolist()
            packing = {"layout": None, "q_lens" if operation == "attention" else "lens": lengths}
            part = getattr(client, operation)(
                *(x[place] for x in tensors),
                caches=[self._row(i) for i in chosen],
                layer=layer,
                **{**options, **packing},
            )
            places.append(place)
            parts.append(part)
        out: Tensor = parts[0].new_zeros(*real.shape, *parts[0].shape[1:])
        for place, part in zip(places, parts, strict=True):
            out[place] = part
        return out

    def _row(self, i: int) -> Cache:
        return self._members[i].state.caches[0]
