"""The keys of one attempt of a group, and their two uses: sealing frames and masking sums.

Each pair of ranks shares a secret, and all ranks share another. Every stream and every masked array
gets a key of its own, derived from one of those secrets and a label that names the use.
"""

import os
from collections.abc import Mapping
from typing import Any

import msgpack
import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from numpy.typing import NDArray

KEY_BYTES, NONCE_BYTES, TAG_BYTES = 32, 12, 16

Words = NDArray[np.unsignedinteger[Any]]
"""A flat array of unsigned integers, whose sums wrap around."""

# Masks are made and added in blocks that stay in the CPU's cache.
_BLOCK_BYTES = 128 << 10
_ZEROS = memoryview(bytes(_BLOCK_BYTES))


def derive_key(secret: bytes, salt: bytes, *label: object) -> bytes:
    """A key for the one use that `label` names."""
    return HKDF(SHA256(), KEY_BYTES, salt, msgpack.packb(["plait 1", *label])).derive(secret)


def _add_keystreams(words: Words, keys: list[tuple[bytes, np.ufunc]]) -> None:
    """Add or subtract, in place, the AES-CTR keystream of each key."""
    streams = [
        (Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor(), operation)
        for key, operation in keys
    ]
    buffer = np.empty(min(words.nbytes, _BLOCK_BYTES) + 16, np.uint8)
    step, little_endian = _BLOCK_BYTES // words.itemsize, words.dtype.newbyteorder("<")
    for start in range(0, len(words), step):
        block = words[start : start + step]
        keystream = buffer[: block.nbytes].view(little_endian)
        for stream, operation in streams:
            stream.update_into(_ZEROS[: block.nbytes], buffer.data)
            operation(block, keystream, out=block)


def random_words(count: int, dtype: type[np.unsignedinteger[Any]]) -> Words:
    """Uniform words that no other rank can predict."""
    words = np.zeros(count, dtype)
    _add_keystreams(words, [(os.urandom(KEY_BYTES), np.add)])
    return words


class StreamCipher:
    """Seals and opens the entries of one stream. The nonce is the entry's number."""

    def __init__(self, key: bytes, label: bytes) -> None:
        self._cipher, self._label = AESGCM(key), label

    def seal(self, number: int, content: bytes) -> bytes:
        """Call it once for each number."""
        return self._cipher.encrypt(number.to_bytes(NONCE_BYTES), content, self._label)

    def open(self, number: int, sealed: bytes | memoryview) -> bytes | None:
        """The content, or None unless `sealed` is exactly what was sealed under this number."""
        try:
            return self._cipher.decrypt(number.to_bytes(NONCE_BYTES), sealed, self._label)
        except InvalidTag:
            return None


class SessionKeys:
    """One rank's secrets. `transcript` is the hash of the handshake. Safe from any thread."""

    def __init__(
        self, rank: int, pair_secrets: Mapping[int, bytes], group_secret: bytes, transcript: bytes
    ) -> None:
        self._rank, self._transcript = rank, transcript
        self._pair_secrets, self._group_secret = pair_secrets, group_secret

    def shared_key(self, label: str | bytes) -> bytes:
        return derive_key(self._group_secret, self._transcript, "shared", label)

    def cipher(self, channel: str, writer: int, reader: int | None, lane: int) -> StreamCipher:
        """A stream to one reader is closed to the other ranks as well."""
        if reader is None:
            secret = self._group_secret
        else:
            secret = self._pair_secrets[reader if writer == self._rank else writer]
        label = ("stream", channel, writer, reader, lane)
        return StreamCipher(derive_key(secret, self._transcript, *label), msgpack.packb(label))

    def pad(self, words: Words, operation: np.ufunc, *label: object) -> None:
        """Add or subtract, in place, words that all ranks know and nobody else does."""
        key = derive_key(self._group_secret, self._transcript, "pad", *label)
        _add_keystreams(words, [(key, operation)])

    def mask(self, words: Words, *label: object) -> None:
        """Hide `words` in place. The masks cancel in the sum over all ranks, and in no smaller one.

        All ranks must give the same label, and never give it again.
        """
        keys: list[tuple[bytes, np.ufunc]] = []
        for other, secret in self._pair_secrets.items():
            key = derive_key(secret, self._transcript, "mask", *label)
            keys.append((key, np.add if other > self._rank else np.subtract))
        _add_keystreams(words, keys)
