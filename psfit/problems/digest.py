"""Names for values, by which ranks and checkpoints tell whether they are the same."""

import hashlib
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np


def digest(value: Any) -> str:
    """A short name for arrays and plain values, and for sequences or dataclasses of them."""
    hashed, left = hashlib.blake2b(digest_size=12), [value]
    while left:
        item = left.pop()
        if isinstance(item, np.ndarray):
            hashed.update(f"{item.dtype}{item.shape}".encode() + item.tobytes())
        elif isinstance(item, list | tuple):
            hashed.update(b"[%d" % len(item))
            left.extend(item)
        elif is_dataclass(item):
            left.append([getattr(item, field.name) for field in fields(item)])
        else:
            hashed.update(f"{item};".encode())
    return hashed.hexdigest()
