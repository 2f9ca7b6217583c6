"""Streams that are sealed under a site's key."""

import io

import numpy as np
import pytest

from plait.errors import SecurityError
from plait.secure import SEALED_PREFIX, SiteKey, open_stream, seal_stream
from plait.transport import values

KEY = SiteKey.generate()
CHUNK, HEADER = 256 << 10, len(SEALED_PREFIX) + 32
SEALED_CHUNK = CHUNK + 16


def sealed(content):
    sink = io.BytesIO()
    with seal_stream(sink, KEY, "step 4") as file:
        file.write(content[:5])
        file.write(content[5:])
    return sink.getvalue()


def opened(stream, key=KEY, label="step 4", size=-1):
    with open_stream(io.BytesIO(stream), key, label) as file:
        return file.read(size)


@pytest.mark.parametrize("size", [0, 1, CHUNK - 1, CHUNK, CHUNK + 1, 3 * CHUNK])
def test_a_stream_opens_to_what_was_written(size):
    content = np.random.default_rng(size).bytes(size)
    assert opened(sealed(content)) == content


def test_a_checkpoint_goes_through_and_cannot_be_read_without_the_key():
    state, sink = {"word": "private", "weights": np.arange(100_000.0)}, io.BytesIO()
    with seal_stream(sink, KEY, "step 4") as file:
        values.dump(state, file)
    assert b"private" not in sink.getvalue()
    with open_stream(io.BytesIO(sink.getvalue()), KEY, "step 4") as file:
        np.testing.assert_equal(values.load(file), state)


def test_the_same_content_is_never_sealed_the_same_way_twice():
    assert sealed(b"content")[HEADER:] != sealed(b"content")[HEADER:]


@pytest.mark.parametrize("other", [{"key": SiteKey.generate()}, {"label": "step 5"}])
def test_another_key_or_label_does_not_open_it(other):
    with pytest.raises(SecurityError, match="another key or for another purpose"):
        opened(sealed(b"content"), **other)


def test_any_change_is_noticed_even_by_a_reader_that_stops_early():
    whole = sealed(bytes(2 * CHUNK))
    first, second = (HEADER + n * SEALED_CHUNK for n in (1, 2))
    damaged = [whole[:end] for end in (0, 5, HEADER - 1, HEADER, first - 1, first, second, -1)]
    damaged.append(whole + b"x")
    damaged.append(whole[:HEADER] + whole[first:second] + whole[HEADER:first] + whole[second:])
    damaged += [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in (0, 20, first)]
    for stream in damaged:
        with pytest.raises(SecurityError, match="cannot open step 4"):
            opened(stream, size=1)


def test_a_stream_whose_writer_failed_does_not_open():
    sink = io.BytesIO()

    def write():
        with seal_stream(sink, KEY, "step 4") as file:
            file.write(bytes(CHUNK + 1))
            raise KeyError

    with pytest.raises(KeyError):
        write()
    with pytest.raises(SecurityError, match="cut short"):
        opened(sink.getvalue())
