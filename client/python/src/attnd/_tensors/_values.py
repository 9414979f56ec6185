"""Callers' options as values that the wire's fields can hold."""

import math
import numbers
import operator
import reprlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from attnd._errors import InvalidArgument
from attnd._tensors._arrays import is_tensor, to_numpy

INT32_MAX = 2**31 - 1
FLOAT32_MAX = float(np.finfo(np.float32).max)
# Half a step beyond the greatest float32, and beneath the least.
_ROUNDS_TO_INFINITY = 2.0**128 - 2.0**103
_ROUNDS_TO_ZERO = 2.0**-150


def refusal(name: str, value: object, need: str) -> InvalidArgument:
    return InvalidArgument(f"{name} is {reprlib.repr(value)}, but must be {need}")


def plain(name: str, value: Any) -> Any:
    """A tensor as a Python number or a list; anything else as it is."""
    if not is_tensor(value):
        return value
    array = to_numpy(name, value)
    if array.ndim > 1:
        raise InvalidArgument(
            f"{name} has shape {list(array.shape)}, but an option is one value or one row of them"
        )
    return array.tolist()


def is_sequence(value: object) -> bool:
    if type(value) in (list, tuple):
        return True
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def flag(name: str, value: Any) -> bool:
    if type(value) is bool:
        return value
    value = plain(name, value)
    if value not in (False, True):
        raise refusal(name, value, "True or False")
    return bool(value)


def integer(name: str, value: Any) -> int:
    if type(value) is int:
        return value
    value = plain(name, value)
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise refusal(name, value, "an integer")
    return operator.index(value)


def int32(name: str, value: Any, minimum: int = -INT32_MAX - 1) -> int:
    number = integer(name, value)
    if not minimum <= number <= INT32_MAX:
        raise refusal(name, number, f"from {minimum} to {INT32_MAX}")
    return number


def int32s(name: str, values: Any, minimum: int = -INT32_MAX - 1) -> list[int]:
    values = plain(name, values)
    if not is_sequence(values):
        raise refusal(name, values, "a list or array of integers")
    if all(type(value) is int and minimum <= value <= INT32_MAX for value in values):
        return list(values)
    return [int32(f"{name}[{i}]", value, minimum) for i, value in enumerate(values)]


def layer(value: Any) -> int:
    is_usual = type(value) is int and 0 <= value <= INT32_MAX
    return int(value) if is_usual else int32("layer", value, minimum=0)


def float32(name: str, value: Any) -> float:
    """Refuses what rounding would make infinite. The server checks infinity and NaN."""
    value = plain(name, value)
    if not isinstance(value, numbers.Real):
        raise refusal(name, value, "a number")
    magnitude: Any = abs(value)
    if _ROUNDS_TO_INFINITY <= magnitude < math.inf:
        raise refusal(name, value, f"within float32's range, ±{FLOAT32_MAX:.4g}")
    if FLOAT32_MAX < magnitude < math.inf:
        return math.copysign(FLOAT32_MAX, value)
    return float(value)


def optional_float32(name: str, value: Any) -> float | None:
    """For options where 0 has a special meaning, so no other value may round to it."""
    if value is None:
        return None
    number = float32(name, value)
    if 0 < abs(number) <= _ROUNDS_TO_ZERO:
        raise refusal(name, number, "large enough not to round to 0 in float32")
    return number


def per_head(name: str, values: Any, heads: int, owner: str) -> list[float]:
    if values is None:
        return []
    values = plain(name, values)
    if not is_sequence(values) or len(values) != heads:
        raise refusal(name, values, f"{heads} numbers, one for each head of {owner}")
    return [float32(f"{name}[{head}]", value) for head, value in enumerate(values)]


def timeout_seconds(value: Any) -> float | None:
    if value is None:
        return None
    value = plain("timeout", value)
    if not isinstance(value, int | float) or not -math.inf <= value <= math.inf:
        raise refusal("timeout", value, "a number of seconds, or None")
    # gRPC takes a deadline past the end of its clock as already expired.
    return None if value > INT32_MAX else float(max(value, 0))
