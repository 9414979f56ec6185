"""Two operations of ggml's CPU back end, called through ctypes on NumPy arrays."""

import contextlib
import ctypes
from ctypes import c_bool, c_float, c_int, c_int64, c_size_t, c_void_p

import numpy as np

TYPES = {np.dtype(np.float32): 0, np.dtype(np.float16): 1}
# Holds every tensor of a call, its graph and its scratch space. Untouched pages cost nothing.
CONTEXT_BYTES = 256 << 20


class InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


# The result's type, then the arguments'.
SIGNATURES = {
    "ggml_init": (c_void_p, InitParams),
    "ggml_free": (None, c_void_p),
    "ggml_new_tensor": (c_void_p, c_void_p, c_int, c_int, ctypes.POINTER(c_int64)),
    "ggml_get_data": (c_void_p, c_void_p),
    "ggml_nbytes": (c_size_t, c_void_p),
    "ggml_new_graph": (c_void_p, c_void_p),
    "ggml_build_forward_expand": (None, c_void_p, c_void_p),
    "ggml_graph_compute_with_ctx": (c_int, c_void_p, c_void_p, c_int),
    "ggml_soft_max_ext": (c_void_p, *[c_void_p] * 3, *[c_float] * 2),
    "ggml_soft_max_add_sinks": (None, c_void_p, c_void_p),
    "ggml_flash_attn_ext": (c_void_p, *[c_void_p] * 5, *[c_float] * 3),
    "ggml_flash_attn_ext_add_sinks": (None, c_void_p, c_void_p),
}


class Ggml:
    """Shapes are in NumPy's order, the reverse of ggml's. Results are float32."""

    def __init__(self, cpu_library):
        self._library = ctypes.CDLL(cpu_library)
        for name, (result, *arguments) in SIGNATURES.items():
            function = getattr(self._library, name)
            function.restype, function.argtypes = result, arguments

    def soft_max_ext(self, x, *, mask=None, scale=1.0, max_bias=0.0, sinks=None):
        with self._context() as context:
            tensors = (self._tensor(context, array) for array in (x, mask))
            node = self._library.ggml_soft_max_ext(context, *tensors, scale, max_bias)
            self._library.ggml_soft_max_add_sinks(node, self._tensor(context, sinks))
            return self._compute(context, node).reshape(x.shape)

    def flash_attn_ext(self, q, k, v, *, scale, mask=None, max_bias=0.0, softcap=0.0, sinks=None):
        """Takes [B, H, L, D], but returns [B, L, H, D]."""
        # With a softcap, no mask and 64 queries or more, ggml can count the padding of its last
        # tile of keys, and is then far from float64. A mask of zeros changes nothing else.
        if softcap and mask is None:
            mask = np.zeros((q.shape[2], k.shape[2]), np.float16)
        with self._context() as context:
            tensors = (self._tensor(context, array) for array in (q, k, v, mask))
            node = self._library.ggml_flash_attn_ext(context, *tensors, scale, max_bias, softcap)
            self._library.ggml_flash_attn_ext_add_sinks(node, self._tensor(context, sinks))
            batch, heads, length, _ = q.shape
            return self._compute(context, node).reshape(batch, length, heads, v.shape[3])

    @contextlib.contextmanager
    def _context(self):
        context = self._library.ggml_init(InitParams(CONTEXT_BYTES, None, False))
        try:
            yield context
        finally:
            self._library.ggml_free(context)

    def _tensor(self, context, array):
        if array is None:
            return None
        shape = (c_int64 * array.ndim)(*reversed(array.shape))
        tensor = self._library.ggml_new_tensor(context, TYPES[array.dtype], array.ndim, shape)
        ctypes.memmove(self._library.ggml_get_data(tensor), array.tobytes(), array.nbytes)
        return tensor

    def _compute(self, context, node):
        graph = self._library.ggml_new_graph(context)
        self._library.ggml_build_forward_expand(graph, node)
        threads = 1
        status = self._library.ggml_graph_compute_with_ctx(context, graph, threads)
        assert status == 0, f"ggml's status is {status}"
        data = ctypes.string_at(self._library.ggml_get_data(node), self._library.ggml_nbytes(node))
        return np.frombuffer(data, np.float32)
