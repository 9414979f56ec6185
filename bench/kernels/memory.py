"""Puts tensors in a device's memory in the form that the kernels take."""

import torch

ROW_ALIGNMENT = 16


class Memory:
    """Keeps alive what it has handed out the address of."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._kept: list[torch.Tensor] = []

    def place(self, tensor: torch.Tensor) -> torch.Tensor:
        """A tensor's contiguous copy on the device, or itself if it is one."""
        self._kept.append(tensor.to(self._device).contiguous())
        return self._kept[-1]

    def keep(self, tensor: torch.Tensor | None) -> int | None:
        """The address of that."""
        return None if tensor is None else self.place(tensor).data_ptr()

    def keep_bytes(self, data: bytes) -> int | None:
        return self.keep(torch.frombuffer(bytearray(data), dtype=torch.uint8))


def align_rows(tensor: torch.Tensor) -> torch.Tensor:
    spare = -tensor.shape[-1] % (ROW_ALIGNMENT // tensor.element_size())
    return torch.nn.functional.pad(tensor, (0, spare)) if spare else tensor
