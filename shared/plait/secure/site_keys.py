"""A site's lasting Ed25519 key: its file, and its public half as text."""

import contextlib
import os
import re
import tempfile
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from plait.errors import InputError

SiteKey = Ed25519PrivateKey

_PUBLIC_KEY = re.compile(r"ed25519:([0-9a-fA-F]{64})")


def load_key(path: str | Path) -> SiteKey:
    """Read a key file, which is PEM without a password."""
    try:
        key = serialization.load_pem_private_key(Path(path).read_bytes(), password=None)
    except OSError as error:
        raise InputError(f"cannot read the key file {path}: {error.strerror}") from None
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Ed25519PrivateKey):
        raise InputError(f"{path} is not an Ed25519 private key in PEM format without a password")
    return key


def load_or_create_key(path: str | Path) -> SiteKey:
    """Read a key file. If there is none, first create one that only its owner can read."""
    if not (path := Path(path)).exists():
        pem = Ed25519PrivateKey.generate().private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.NoEncryption(),
        )
        try:
            # A temporary file has mode 0600, and a link never replaces another process's key.
            with tempfile.NamedTemporaryFile(dir=path.parent) as draft:
                draft.write(pem)
                draft.flush()
                os.fsync(draft.fileno())
                with contextlib.suppress(FileExistsError):
                    os.link(draft.name, path)
        except OSError as error:
            raise InputError(f"cannot write the key file {path}: {error.strerror}") from None
    return load_key(path)


def format_public_key(key: SiteKey | Ed25519PublicKey) -> str:
    """The public half of a key, as partners write it in their policies."""
    public = key.public_key() if isinstance(key, Ed25519PrivateKey) else key
    return f"ed25519:{public.public_bytes_raw().hex()}"


def parse_public_key(text: str) -> Ed25519PublicKey:
    """The inverse of `format_public_key`."""
    # The message leaves the text out, in case somebody pasted a private key.
    if not (found := _PUBLIC_KEY.fullmatch(text.strip())):
        raise InputError("a public key is 'ed25519:' followed by 64 hexadecimal digits")
    return Ed25519PublicKey.from_public_bytes(bytes.fromhex(found[1]))
