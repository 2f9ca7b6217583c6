"""Keys, sealing and masked sums. Nothing here talks to Redis.

docs/secure-sums.md describes the protocol. Every primitive comes from `cryptography`.
"""

from plait.secure.handshake import Member
from plait.secure.sealed_files import SEALED_PREFIX, open_stream, seal_stream
from plait.secure.site_keys import (
    SiteKey,
    format_public_key,
    load_key,
    load_or_create_key,
    parse_public_key,
)

__all__ = [
    "SEALED_PREFIX",
    "Member",
    "SiteKey",
    "format_public_key",
    "load_key",
    "load_or_create_key",
    "open_stream",
    "parse_public_key",
    "seal_stream",
]
