"""The benchmark's rows, at sizes that a test can afford."""


def shrink(row):
    """The same kind of row on the CPU, with two short sequences."""
    row = row | {"device": "cpu"}
    if row["op"] == "softmax":
        return short_axes(row) | ({"mask": short_axes(row["mask"])} if "mask" in row else {})
    if row["op"] == "gated_delta":
        return row | {"lens": [min(length, 20) for length in row["lens"][:2]]}
    q_lens = [min(length, 9) for length in row["q_lens"][:2]]
    row = row | {"q_lens": q_lens} | ({"kv_lens": [70] * len(q_lens)} if "kv_lens" in row else {})
    if "shared_keys" in row:
        row["shared_keys"] = 64
    if "mask" in row:
        row["mask"] = row["mask"] | {"shape": [*row["mask"]["shape"][:2], 9, 9]}
        row["mask"]["documents"] = [4, 5]
    return row | ({"window_left": 3} if "window_left" in row else {})


def short_axes(tensor):
    return tensor | {"shape": [min(size, 9) for size in tensor["shape"]]}
