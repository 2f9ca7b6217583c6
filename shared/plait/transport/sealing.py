"""Sealed frames, which show Redis nothing but their size.

A sealed frame is an ordinary frame with a fixed head. Its data is the whole of the real frame,
encrypted by AES-GCM. The key belongs to one stream and the nonce is the entry's number, so an entry
opens only in the place where it was written.
"""

from plait.errors import SecurityError
from plait.secure.session import SessionKeys, StreamCipher
from plait.transport import frames
from plait.transport.frames import Frame
from plait.transport.keys import Stream
from plait.transport.resp import Buffer

SEALED_HEAD = {"sealed": True}
_PREAMBLE_BYTES = len(frames.encode_preamble(SEALED_HEAD, 0))
MAX_ENTRY_BYTES = _PREAMBLE_BYTES + frames.MAX_DATA_BYTES


class Sealer:
    """Seals and opens the frames of one rank, on every channel. It is safe from any thread."""

    def __init__(self, keys: SessionKeys) -> None:
        self._keys = keys
        self._ciphers: dict[tuple[str, Stream], StreamCipher] = {}

    def _cipher(self, channel: str, stream: Stream) -> StreamCipher:
        if (cipher := self._ciphers.get((channel, stream))) is None:
            cipher = self._ciphers[channel, stream] = self._keys.cipher(channel, *stream)
        return cipher

    def seal(self, channel: str, stream: Stream, number: int, *frame: Buffer) -> list[bytes]:
        """The preamble and data that take the place of a frame. Call it once for each entry."""
        sealed = self._cipher(channel, stream).seal(number, b"".join(frame))
        return [frames.encode_preamble(SEALED_HEAD, len(sealed)), sealed]

    def open(self, channel: str, stream: Stream, number: int, entry: Buffer) -> Frame:
        """The real frame, whose data is read-only."""
        entry = memoryview(entry)
        size = len(entry) - _PREAMBLE_BYTES
        is_sealed = 0 <= size <= frames.MAX_DATA_BYTES and (
            entry[:_PREAMBLE_BYTES] == frames.encode_preamble(SEALED_HEAD, size)
        )
        if not is_sealed:
            raise rejected(channel, stream, number, "it is not a sealed frame")
        if (frame := self._cipher(channel, stream).open(number, entry[_PREAMBLE_BYTES:])) is None:
            why = "it was altered, replayed from elsewhere, or sealed with another key"
            raise rejected(channel, stream, number, why)
        return frames.decode(frame)


def rejected(channel: str, stream: Stream, number: int, why: str) -> SecurityError:
    return SecurityError(
        f"entry {number} from rank {stream.writer} on channel {channel!r} was rejected: {why}; "
        "find out who can write to this Redis"
    )
