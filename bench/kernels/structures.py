"""Copies of the structures in kernels/, field for field."""

import ctypes
from ctypes import c_bool, c_float, c_int32, c_int64, c_uint8, c_void_p

import torch

DTYPE_CODES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2, torch.bool: 3}
PAGE_TOKENS = 64
POOL_UNIT = 256


def fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Mask(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("dtype", c_uint8),
        *fields(c_int32, "batches heads"),
        *fields(c_int64, "batch_stride head_stride row_stride column_stride"),
    )


class AttentionShape(ctypes.Structure):
    _fields_ = (("dtype", c_uint8), *fields(c_int32, "q_heads kv_heads key_size value_size"))


class AttentionSequence(ctypes.Structure):
    _fields_ = (
        *fields(c_int32, "q_row kv_row q_len kv_len q_offset window_left window_right"),
        *fields(c_float, "scale softcap max_bias"),
        *fields(c_int32, "mask_batch first_kept split_keys"),
        *fields(c_void_p, "alibi_slopes sinks"),
        ("mask", Mask),
        *fields(c_void_p, "pages parts mask_classes"),
    )


class AttentionBatch(ctypes.Structure):
    _fields_ = (
        ("shape", AttentionShape),
        *fields(c_void_p, "q k v out lse"),
        *fields(c_int32, "q_rows kv_rows"),
        *fields(c_void_p, "sequences tiles"),
        ("tile_count", c_int32),
        *fields(c_void_p, "tile_counter pool"),
        ("pool_bytes", c_int64),
        ("phase", c_uint8),
    )


class SoftmaxProblem(ctypes.Structure):
    _fields_ = (
        *fields(c_uint8, "dtype axis"),
        ("shape", c_int32 * 4),
        *fields(c_float, "scale max_bias"),
        ("x", c_void_p),
        ("x_strides", c_int64 * 4),
        ("out", c_void_p),
        ("out_strides", c_int64 * 4),
        ("sinks", c_void_p),
        ("mask", Mask),
    )


class GatedDeltaShape(ctypes.Structure):
    _fields_ = (
        ("dtype", c_uint8),
        *fields(c_int32, "q_heads k_heads v_heads key_size value_size"),
        ("gate_per_channel", c_bool),
    )


class Gate(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("dtype", c_uint8),
        *fields(c_int32, "token_stride head_stride"),
    )


class GatedDeltaSequence(ctypes.Structure):
    _fields_ = (
        *fields(c_int32, "row length"),
        ("scale", c_float),
        *fields(c_bool, "l2norm delta"),
        *fields(Gate, "g beta"),
        ("token_mask", c_void_p),
        ("first_mask_bit", c_int64),
        *fields(c_void_p, "initial_state final_state"),
        ("segment_length", c_int32),
        ("scratch", c_void_p),
    )


class GatedDeltaBatch(ctypes.Structure):
    _fields_ = (
        ("shape", GatedDeltaShape),
        *fields(c_void_p, "q k v out"),
        ("rows", c_int32),
        ("sequences", c_void_p),
        ("phase", c_uint8),
        ("tiles", c_void_p),
        ("tile_count", c_int32),
    )


class Launch(ctypes.Structure):
    _fields_ = (("phase", c_uint8), ("tile_count", c_int32))
