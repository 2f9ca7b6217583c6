"""Encrypts a stream of bytes, such as a checkpoint, so that only its own site can read it.

The format is `SEALED_PREFIX`, a random salt, and chunks sealed by AES-GCM under their numbers. The
key is derived from the site's key, the salt and a label. Every chunk is full except the last, which
may be empty, so a stream that was cut short at any point fails to open.
"""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any, cast

from plait.errors import SecurityError
from plait.secure.session import KEY_BYTES, TAG_BYTES, StreamCipher, derive_key
from plait.secure.site_keys import SiteKey

SEALED_PREFIX = b"plait sealed 1\n"
_CHUNK_BYTES = 256 << 10


def _cipher(key: SiteKey, salt: bytes, label: str) -> StreamCipher:
    return StreamCipher(derive_key(key.private_bytes_raw(), salt, "file", label), SEALED_PREFIX)


def _read_up_to(source: IO[bytes], size: int) -> bytes:
    pieces = []
    while size and (piece := source.read(size)):
        pieces.append(piece)
        size -= len(piece)
    return b"".join(pieces)


class _Sealer(io.RawIOBase):
    def __init__(self, sink: IO[bytes], cipher: StreamCipher) -> None:
        self._sink, self._cipher = sink, cipher
        self._pending, self._number = bytearray(), 0

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        whole = rest = memoryview(data).cast("B")
        while len(rest) >= (room := _CHUNK_BYTES - len(self._pending)):
            self._pending += rest[:room]
            self.write_chunk()
            rest = rest[room:]
        self._pending += rest
        return len(whole)

    def write_chunk(self) -> None:
        content, self._pending = bytes(self._pending), bytearray()
        self._number += 1
        self._sink.write(self._cipher.seal(self._number, content))


class _Opener(io.RawIOBase):
    def __init__(self, source: IO[bytes], cipher: StreamCipher, label: str) -> None:
        self._source, self._cipher, self._label = source, cipher, label
        self._unread, self._number, self.is_at_last_chunk = memoryview(b""), 0, False

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._unread and not self.is_at_last_chunk:
            self.read_chunk()
        piece, self._unread = self._unread[: len(buffer)], self._unread[len(buffer) :]
        buffer[: len(piece)] = piece
        return len(piece)

    def read_chunk(self) -> None:
        sealed = _read_up_to(self._source, _CHUNK_BYTES + TAG_BYTES)
        if (content := self._cipher.open(self._number + 1, sealed)) is None:
            raise SecurityError(
                f"cannot open {self._label}: it was altered or cut short, "
                "or sealed with another key or for another purpose"
            )
        self._number += 1
        self._unread, self.is_at_last_chunk = memoryview(content), len(content) < _CHUNK_BYTES


@contextmanager
def seal_stream(sink: IO[bytes], key: SiteKey, label: str) -> Iterator[IO[bytes]]:
    """A file whose bytes go to `sink`, sealed. After an error in the block, they cannot be opened.

    `label` says what the bytes are, such as "the checkpoint of job J, step 4, rank 1".
    """
    salt = os.urandom(KEY_BYTES)
    sink.write(SEALED_PREFIX + salt)
    with _Sealer(sink, _cipher(key, salt, label)) as sealer:
        yield cast(IO[bytes], sealer)
        sealer.write_chunk()


@contextmanager
def open_stream(source: IO[bytes], key: SiteKey, label: str) -> Iterator[IO[bytes]]:
    """A file that reads what `seal_stream` wrote with the same key and label.

    A read returns only verified bytes, or raises `SecurityError`. Leaving the block verifies the
    rest.
    """
    if _read_up_to(source, len(SEALED_PREFIX)) != SEALED_PREFIX:
        raise SecurityError(f"cannot open {label}: it is not sealed")
    opener = _Opener(source, _cipher(key, _read_up_to(source, KEY_BYTES), label), label)
    with io.BufferedReader(opener) as reader:
        yield reader
        while not opener.is_at_last_chunk:
            opener.read_chunk()
