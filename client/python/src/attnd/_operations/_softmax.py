"""The softmax operation: arguments to a request, and its reply to the result."""

from typing import Any

from attnd._errors import InvalidArgument
from attnd._operations import _masks, _reports
from attnd._tensors import _arrays, _gpu, _values
from attnd._tensors._payload import WireTensor
from attnd._transport import _wire
from attnd.v1 import softmax_pb2


def prepare(options: dict[str, Any]) -> _wire.Prepared:
    """Takes Client.softmax's arguments by name."""
    x = options["x"]
    array = _gpu.kernel_input("x", x)
    if not 1 <= array.ndim <= 4:
        raise InvalidArgument(
            f"x has shape {list(array.shape)}, but needs 1 to 4 axes, the last of "
            "[B, H, rows, cols]; reshape it"
        )
    tensors = {"x": WireTensor.of(array, _arrays.native_dtype(array))}
    if options["mask"] is not None:
        tensors["mask"] = _masks.softmax_mask(options["mask"], array.shape)
    heads = array.shape[-3] if array.ndim >= 3 else 1
    header = softmax_pb2.SoftmaxRequest(
        scale=_values.optional_float32("scale", options["scale"]),
        max_bias=_values.optional_float32("max_bias", options["max_bias"]),
        sinks=_values.per_head("sinks", options["sinks"], heads, "x, read as [B, H, rows, cols]"),
        axis=_values.int32("axis", options["axis"]),
        verify=_values.flag("verify", options["verify"]),
    )
    return_report = _values.flag("return_report", options["return_report"])

    def finish(reply: _wire.Reply) -> Any:
        out = _arrays.from_numpy(reply.tensors["out"], x)
        return _reports.outcome([out], reply, return_report)

    gpu = _gpu.common_tensor([array])
    return _wire.Prepared(_wire.request("softmax", header, tensors, array.nbytes, gpu), finish)
