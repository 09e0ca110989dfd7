"""Array types, and named arrays as bytes."""

import io
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def as_json(value: object) -> Array:
    return np.frombuffer(msgspec.json.encode(value), np.uint8)


def from_json(array: Array) -> Any:
    return msgspec.json.decode(array.tobytes())


def pack(arrays: dict[str, Any]) -> bytes:
    """An .npz archive, whose zip format checksums every array."""
    buffer = io.BytesIO()
    np.savez(buffer, allow_pickle=False, **arrays)
    return buffer.getvalue()


def unpack(content: bytes) -> dict[str, Array]:
    with np.load(io.BytesIO(content), allow_pickle=False) as archive:
        return dict(archive)
