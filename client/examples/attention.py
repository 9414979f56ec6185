"""Causal attention over two sequences of different lengths, on the server at $ATTND_ADDRESS."""

import numpy as np

import attnd

rng = np.random.default_rng(0)
lengths = [5, 300]
# [length, heads, size] each: 8 query heads share 2 key/value heads.
q = [rng.standard_normal((length, 8, 64), dtype=np.float32) for length in lengths]
k = [rng.standard_normal((length, 2, 64), dtype=np.float32) for length in lengths]
v = [rng.standard_normal((length, 2, 64), dtype=np.float32) for length in lengths]

with attnd.Client() as client:
    out, report = client.attention(q, k, v, causal=True, verify=True, return_report=True)

print("shapes:", [sequence.shape for sequence in out])
print(f"computed on {report.device} by the {report.kernel} kernel")
assert report.verification is not None
print(f"relative error against float64: {report.verification.relative_error:.1e}")
