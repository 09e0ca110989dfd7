"""Array types, and named arrays as bytes."""

from typing import Any

import google_crc32c
import msgspec
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def as_json(value: object) -> Array:
    return np.frombuffer(msgspec.json.encode(value), np.uint8)


def from_json(array: Array) -> Any:
    return msgspec.json.decode(array.tobytes())


def checksum(content: Any) -> bytes:
    """CRC-32C of a buffer, as Zarr's codec appends it."""
    return int(google_crc32c.value(np.frombuffer(content, np.uint8))).to_bytes(4, "little")


def pack(arrays: dict[str, Any]) -> memoryview:
    """A MessagePack map from name to type, shape and bytes, followed by its checksum."""
    plain = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    content = bytearray()
    fields = {name: (array.dtype.str, array.shape, array.reshape(-1).view("u1").data) for name, array in plain.items()}
    msgspec.msgpack.Encoder().encode_into(fields, content)
    content += checksum(content)
    return memoryview(content)


def unpack(content: bytes) -> dict[str, Array]:
    body = memoryview(content)[:-4]
    if len(content) < 5 or checksum(body) != content[-4:]:
        raise ValueError("the checksum does not match")
    stored = msgspec.msgpack.decode(body, type=dict[str, tuple[str, tuple[int, ...], memoryview]])
    return {name: np.frombuffer(data, kind).reshape(shape).copy() for name, (kind, shape, data) in stored.items()}
