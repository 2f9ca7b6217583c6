import msgpack
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from plait.errors import InputError, TransportError
from plait.transport import frames

WHOLE = frames.encode_preamble({"call": 7, "shape": [2, 3], "dtype": "<f4"}, 24) + bytes(range(24))


@given(st.dictionaries(st.text(), st.integers(0, 2**63) | st.text()), st.binary())
def test_a_frame_decodes_as_it_does_with_stock_msgpack(head, data):
    entry = frames.encode_preamble(head, len(data)) + data
    assert frames.decode(entry) == (head, data)
    assert msgpack.unpackb(entry) == {"v": 1, "size": len(data), "head": head, "data": data}


@settings(max_examples=1000)
@given(st.integers(0, len(WHOLE)), st.integers(0, 8), st.binary(max_size=8))
def test_a_damaged_frame_is_refused_cleanly_or_is_still_what_msgpack_reads(at, lost, added):
    entry = WHOLE[:at] + added + WHOLE[at + lost :]
    try:
        head, data = frames.decode(entry)
    except TransportError:
        return
    stock = msgpack.unpackb(entry)
    assert (repr(stock["head"]), stock["data"]) == (repr(head), data)


@given(st.integers(0, len(WHOLE) - 1))
def test_a_frame_cut_short_is_refused(length):
    with pytest.raises(TransportError):
        frames.decode(WHOLE[:length])


def test_another_wire_version_is_named():
    with pytest.raises(TransportError, match="wire version 9 and this Plait reads version 1"):
        frames.decode(WHOLE[:3] + b"\x09" + WHOLE[4:])


def test_a_frame_over_the_limit_is_refused_before_it_is_sent_or_read():
    size = frames.MAX_DATA_BYTES + 1
    with pytest.raises(InputError, match="at most"):
        frames.encode_preamble({}, size)
    with pytest.raises(TransportError, match="size limit"):
        frames.data_size(WHOLE[:10] + size.to_bytes(4) + WHOLE[14:19], size + 100)
