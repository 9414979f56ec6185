"""One recurrent layer of a Cache. Its states are Transformers' own, unless the layer is patched."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor
from transformers.cache_utils import LinearAttentionLayer

from attnd._errors import FailedPrecondition


class StateLayer(LinearAttentionLayer):
    def __init__(self, number_of_states: int) -> None:
        super().__init__(number_of_states)
        # If so, the recurrent state that is held here has nothing in it.
        self.on_server = False
        # Transformers reads its history as one state a token, though a longer step may leave one
        # for all its tokens. It has the state at each length from `_first_recorded` to `_recorded`.
        self._first_recorded = self._recorded = 0
        # Its length when stack() made it.
        self._stacked_at = 0

    @property
    def batch_size(self) -> int:
        states = (*self.conv_states.values(), *self.recurrent_states.values())
        return next((len(state) for state in states if state is not None), -1)

    def take_back(self, state: Tensor) -> None:
        self.recurrent_states[0], self.on_server = state, False

    def saved(self) -> dict[str, Tensor]:
        """What it takes to go on, with no record of the past."""
        if not (states := self._states()):
            return {}
        length = torch.tensor(int(self.get_seq_length()))
        return states | {"length": length, "on_server": torch.tensor(self.on_server)}

    def restore(self, saved: dict[str, Tensor]) -> None:
        self._set_states(saved)
        self.cumulative_length_linear.copy_(saved["length"])
        self.on_server = bool(saved["on_server"])

    @classmethod
    def stack(cls, layers: Sequence[Self]) -> Self:
        """A layer with the row of each. One that is empty has states of 0."""
        stacked, rows = cls(layers[0].number_of_states), [layer._states() for layer in layers]
        if len(places := {x.on_server for x, row in zip(layers, rows, strict=True) if row}) > 1:
            raise FailedPrecondition(
                "some caches of the stack have their recurrent states on the server, and others in "
                "the client; stack those of one kind"
            )
        like = max(rows, key=len)
        stacked.on_server = any(places)
        stacked._set_states(
            {
                name: torch.cat([row[name] if row else torch.zeros_like(state) for row in rows])
                for name, state in like.items()
            }
        )
        stacked._stacked_at = max(int(layer.get_seq_length()) for layer in layers)
        stacked.cumulative_length_linear.fill_(stacked._stacked_at)
        return stacked

    def unstack(self, layers: Sequence[Self]) -> None:
        """Gives each of the layers that were stacked its row, as it is after a pass."""
        states, added = self._states(), int(self.get_seq_length()) - self._stacked_at
        for i, layer in enumerate(layers):
            length = int(layer.get_seq_length()) + added
            layer._set_states({name: state[i : i + 1] for name, state in states.items()})
            layer.cumulative_length_linear.fill_(length)
            layer.on_server = self.on_server

    def claim_for_server(self, state: Tensor | None) -> bool:
        """Whether a patched layer's state is on the server. It stays here if it may be cropped."""
        if state is None and not self.record_past:
            self.on_server = True
        return self.on_server

    def move_to(self, device: torch.device) -> None:
        for states in (self.conv_states, self.recurrent_states):
            states.update({i: x.to(device) for i, x in states.items() if x is not None})
        self.cumulative_length_linear = self.cumulative_length_linear.to(device)
        self.device = self.device and device

    def activate_past_recording(self, recurrent_states_to_keep: int = 0) -> None:
        # A second call drops the history of states, but not that of the convolution.
        if not self.record_past or any(self.is_recurrent_states_initialized.values()):
            self._forget()
        super().activate_past_recording(recurrent_states_to_keep)

    def update_recurrent_state(
        self, recurrent_states: Tensor | list[Tensor], state_idx: int = 0, **kwargs: Any
    ) -> Tensor:
        if self.record_past and (length := int(self.get_seq_length())) != self._recorded:
            count = 1 if isinstance(recurrent_states, Tensor) else len(recurrent_states)
            if length - count > self._recorded:
                self._first_recorded = length - count + 1
            self._recorded = length
        return super().update_recurrent_state(recurrent_states, state_idx, **kwargs)

    def can_remove(self, tokens: int) -> bool:
        if not tokens or self.batch_size < 0:
            return True
        return self.record_past and int(self.get_seq_length()) - tokens >= self._first_recorded

    def crop(self, tokens_to_remove: int) -> None:
        if self.record_past and self.batch_size >= 0:
            super().crop(tokens_to_remove)
            self._forget()

    def reorder_cache(self, beam_idx: Any) -> None:
        super().reorder_cache(beam_idx)
        # Transformers leaves its history in the old order.
        for number, states in self.recurrent_states_history.items() if self.record_past else ():
            self.recurrent_states_history[number] = [x[beam_idx.to(x.device)] for x in states]

    def _states(self) -> dict[str, Tensor]:
        states = {}
        for i in range(self.number_of_states):
            if (conv := self.conv_states[i]) is not None and self.has_previous_state[i]:
                # While recording, it has a column for each token. A negative padding cuts.
                width: Any = self.conv_kernel_size[i]
                states[f"conv.{i}"] = torch.nn.functional.pad(conv, (width - conv.shape[-1], 0))
            if (state := self.recurrent_states[i]) is not None:
                states[f"recurrent.{i}"] = state
        return states

    def _set_states(self, states: dict[str, Tensor]) -> None:
        """Leaves the length wrong."""
        for i in range(self.number_of_states):
            if f"conv.{i}" in states:
                self.update_conv_state(states[f"conv.{i}"], i)
            if f"recurrent.{i}" in states:
                self.update_recurrent_state(states[f"recurrent.{i}"], i)

    def _forget(self) -> None:
        self._first_recorded = self._recorded = int(self.get_seq_length())
