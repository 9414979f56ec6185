"""One recurrent layer of a Cache. Its states are Transformers' own, unless the layer is patched."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import LinearAttentionLayer


class StateLayer(LinearAttentionLayer):
    def __init__(self, number_of_states: int) -> None:
        super().__init__(number_of_states)
        # If so, the recurrent state that is held here has nothing in it.
        self.on_server = False
        # Transformers reads its history as one state a token, though a longer step may leave one
        # for all its tokens. It has the state at each length from `_first_recorded` to `_recorded`.
        self._first_recorded = self._recorded = 0

    @property
    def batch_size(self) -> int:
        states = (*self.conv_states.values(), *self.recurrent_states.values())
        return next((len(state) for state in states if state is not None), -1)

    def take_back(self, state: Tensor) -> None:
        self.recurrent_states[0], self.on_server = state, False

    def saved(self) -> dict[str, Tensor]:
        """What it takes to go on, with no record of the past."""
        saved = {}
        for i in range(self.number_of_states):
            if (conv := self.conv_states[i]) is not None and self.has_previous_state[i]:
                # While recording, it has a column for each token. A negative padding cuts.
                width: Any = self.conv_kernel_size[i]
                saved[f"conv.{i}"] = torch.nn.functional.pad(conv, (width - conv.shape[-1], 0))
            if (state := self.recurrent_states[i]) is not None:
                saved[f"recurrent.{i}"] = state
        if not saved:
            return {}
        length = torch.tensor(int(self.get_seq_length()))
        return saved | {"length": length, "on_server": torch.tensor(self.on_server)}

    def restore(self, saved: dict[str, Tensor]) -> None:
        for i in range(self.number_of_states):
            if f"conv.{i}" in saved:
                self.update_conv_state(saved[f"conv.{i}"], i)
            if f"recurrent.{i}" in saved:
                self.update_recurrent_state(saved[f"recurrent.{i}"], i)
        self.cumulative_length_linear.copy_(saved["length"])
        self.on_server = bool(saved["on_server"])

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

    def _forget(self) -> None:
        self._first_recorded = self._recorded = int(self.get_seq_length())
