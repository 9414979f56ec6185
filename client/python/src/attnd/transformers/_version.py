"""Importing this refuses releases that lie outside the `transformers` extra of pyproject.toml."""

import torch
import transformers


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")[:2]))


if not (5, 27) <= _release(transformers.__version__) < (6, 0):
    raise ImportError(
        "attnd.transformers needs Transformers 5.27 or a later 5.x, but "
        f"{transformers.__version__} is installed; pip install 'transformers>=5.27,<6'"
    )
if _release(torch.__version__) < (2, 8):
    raise ImportError(
        f"attnd.transformers needs PyTorch 2.8 or later, but {torch.__version__} is installed"
    )
