"""Nested values and arrays as one checksummed safetensors file: no pickle, and corruption is detected."""

import json
import zlib
from typing import Any

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from retrodream.utils.errors import CorruptDataError

StateDict = dict[str, Any]  # JSON values and NumPy arrays


def serialize_state(state: StateDict) -> bytes:
    arrays: dict[str, np.ndarray] = {}

    def extract_arrays(value: Any, path: str) -> Any:
        if isinstance(value, np.ndarray):
            arrays[path] = np.asarray(value, order="C")
            return {"$array": path}
        if isinstance(value, dict):
            return {key: extract_arrays(item, f"{path}/{key}") for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [extract_arrays(item, f"{path}/{index}") for index, item in enumerate(value)]
        return value.item() if isinstance(value, np.generic) else value

    metadata = json.dumps(extract_arrays(state, "")).encode()
    arrays["outline"] = np.frombuffer(metadata, np.uint8)
    content = safetensors.numpy.save(arrays | {"checksum": np.array([_compute_checksum(arrays)])})
    arrays.clear()  # `extract_arrays` refers to itself, and would hold them until a garbage collection
    return content


def deserialize_state(content: bytes, name: object) -> StateDict:
    """`name` identifies the source in the error for corrupt bytes."""
    try:
        arrays = safetensors.numpy.load(content)
        if arrays.pop("checksum")[0] != _compute_checksum(arrays):
            raise ValueError("its checksum is wrong")
        return json.loads(
            arrays["outline"].tobytes(),
            object_hook=lambda entry: arrays[entry["$array"]] if "$array" in entry else entry,
        )
    except (SafetensorError, KeyError, ValueError) as error:
        raise CorruptDataError(f"{name} is corrupt ({error})") from error


def _compute_checksum(arrays: dict[str, np.ndarray]) -> int:
    checksum = 0
    for name, array in sorted(arrays.items()):
        checksum = zlib.crc32(f"{name}{array.dtype}{array.shape}".encode(), checksum)
        checksum = zlib.crc32(array.reshape(-1).view(np.uint8).data, checksum)
    return checksum
