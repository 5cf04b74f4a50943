import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from retrodream.utils.errors import CorruptDataError
from retrodream.utils.serialization import deserialize_state, serialize_state

STATE = {"a": [1, 2.5, None, "x"], "b": {"c": np.arange(40.0).reshape(5, 8).T, "d": np.float32(2), "e": np.zeros(0)}}


def test_state_round_trips():
    np.testing.assert_equal(deserialize_state(serialize_state(STATE), "file"), STATE)


@given(st.data())
def test_truncation_or_a_changed_byte_is_detected(data):
    content = bytearray(serialize_state(STATE))
    index = data.draw(st.integers(0, len(content) - 1))
    with pytest.raises(CorruptDataError, match="file is corrupt"):
        deserialize_state(bytes(content[:index]), "file")
    content[index] ^= 0x11
    with pytest.raises(CorruptDataError):
        deserialize_state(bytes(content), "file")
