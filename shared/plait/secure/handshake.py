"""How the ranks of a group introduce themselves and agree on keys.

1. With its hello, each rank posts an *offer*: a new X25519 public key, and whether to seal.
2. Each rank posts an *introduction*: its site, the job's digest and so on. If any rank wants
   sealing, the introduction is encrypted under a random seed, and the seed is encrypted for each of
   the other ranks. The seeds together are the group's secret.
3. If any rank has pinned partners, each rank signs the *transcript*, a hash of all of the above.

Steps 1 and 2 are part of messages that ranks send anyway, so only step 3 costs a round trip.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgpack
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.hashes import SHA256, Hash

from plait.errors import InputError, SecurityError
from plait.secure.session import KEY_BYTES, TAG_BYTES, SessionKeys, StreamCipher, derive_key
from plait.secure.site_keys import SiteKey, format_public_key, parse_public_key

_SEALED_SEED_BYTES = KEY_BYTES + TAG_BYTES


@dataclass(frozen=True)
class Member:
    """Who a rank is, and what it asks of its group.

    `job` is a digest of the job as this rank was told it, and must be the same on all ranks.
    `about` is plain data for the other ranks. If any rank sets `seal`, all frames are encrypted.
    `partners` maps each site that may take part to its public key, and implies `seal`. The rank's
    own site need not be listed. `key` is what this rank's site proves its name with.
    """

    site: str
    job: bytes
    about: Mapping[str, Any] = field(default_factory=dict)
    seal: bool = False
    key: SiteKey | None = None
    partners: Mapping[str, str | Ed25519PublicKey] | None = None


class Participant(NamedTuple):
    """What a rank told the others of its `Member`."""

    site: str
    about: dict[str, Any]


class Introduction(NamedTuple):
    """The defaults describe a rank that joined without a `Member`."""

    is_near: bool
    site: str = ""
    job: bytes = b""
    about: Mapping[str, Any] = {}
    wants_secure_mode: bool = False
    public_key: str | None = None
    has_partners: bool = False

    def pack(self) -> bytes:
        try:
            return bytes(msgpack.packb(self))
        except (TypeError, ValueError, OverflowError) as error:
            raise InputError(f"a member's `about` must be plain data: {error}") from None

    @classmethod
    def unpack(cls, packed: bytes) -> "Introduction":
        return cls(*msgpack.unpackb(packed, strict_map_key=False))


def _hash(*items: object) -> bytes:
    digest = Hash(SHA256())
    digest.update(msgpack.packb(items))
    return digest.finalize()


def _name(rank: int, introduction: Introduction) -> str:
    return f"rank {rank} (site {introduction.site!r})" if introduction.site else f"rank {rank}"


def check_same_job(introductions: Sequence[Introduction]) -> None:
    ranks_by_job: dict[bytes, list[str]] = {}
    for rank, introduction in enumerate(introductions):
        ranks_by_job.setdefault(introduction.job, []).append(_name(rank, introduction))
    if len(ranks_by_job) > 1:
        sides = [
            f"digest {job.hex()[:12] or 'none'} at {', '.join(names)}"
            for job, names in ranks_by_job.items()
        ]
        raise SecurityError(f"the ranks were given different jobs: {'; '.join(sides)}")


class Handshake:
    """One rank's side. Its methods are in the order of their use."""

    def __init__(self, group: str, attempt: int, rank: int, member: Member, secure: bool) -> None:
        self._context, self._rank, self._key = (group, attempt), rank, member.key
        self._pins = None if member.partners is None else _pins(member, member.partners)
        self._own = Introduction(
            False,
            member.site,
            member.job,
            dict(member.about),
            secure,
            None if member.key is None else format_public_key(member.key),
            self._pins is not None,
        )
        self._own.pack()  # refuse bad data before the other ranks start to wait
        self._private = X25519PrivateKey.from_private_bytes(os.urandom(KEY_BYTES))
        self._seed = os.urandom(KEY_BYTES)
        self._pair_secrets: dict[int, bytes] = {}
        self._offers_hash = self._transcript = b""
        self.introductions: list[Introduction] = []
        self.offer = {
            "key": self._private.public_key().public_bytes_raw(),
            "seal": bool(member.seal or secure or self._pins is not None),
        }

    def introduction(self, is_near: bool) -> Introduction:
        return self._own._replace(is_near=is_near)

    def seal_introduction(self, offers: Sequence[Mapping[str, Any]], is_near: bool) -> bytes:
        """This rank's seed for each rank, followed by its introduction."""
        self._offers_hash = _hash(self._context, offers)
        seeds = []
        for other, offer in enumerate(offers):
            try:
                public = X25519PublicKey.from_public_bytes(offer["key"])
                self._pair_secrets[other] = self._private.exchange(public)
            except (KeyError, TypeError, ValueError):
                raise SecurityError(
                    f"rank {other} offered no usable key, so the group cannot be sealed; "
                    "install the same release everywhere"
                ) from None
            seeds.append(self._cipher(self._pair_secrets[other], self._rank).seal(0, self._seed))
        packed = self.introduction(is_near).pack()
        return b"".join(seeds) + self._cipher(self._seed, self._rank).seal(0, packed)

    def _cipher(self, secret: bytes, writer: int) -> StreamCipher:
        return StreamCipher(derive_key(secret, self._offers_hash, "introduction", writer), b"")

    def open_introductions(self, posts: Sequence[bytes]) -> SessionKeys:
        """Read what `seal_introduction` gave on each rank."""
        seeds, start = [], self._rank * _SEALED_SEED_BYTES
        for writer, post in enumerate(posts):
            sealed_seed = post[start : start + _SEALED_SEED_BYTES]
            rest = post[len(posts) * _SEALED_SEED_BYTES :]
            seed = self._cipher(self._pair_secrets[writer], writer).open(0, sealed_seed)
            if seed is None or (packed := self._cipher(seed, writer).open(0, rest)) is None:
                raise SecurityError(
                    f"rank {self._rank} cannot agree on keys with rank {writer}: "
                    "a message of the handshake was altered on its way"
                )
            seeds.append(seed)
            self.introductions.append(Introduction.unpack(packed))
        self._transcript = _hash(self._offers_hash, self.introductions)
        others = {rank: key for rank, key in self._pair_secrets.items() if rank != self._rank}
        return SessionKeys(self._rank, others, b"".join(seeds), self._transcript)

    def sign(self) -> tuple[bytes | None, str | None]:
        """This rank's signature if it has a key, and its objection to the others if it has one."""
        signature = None if self._key is None else self._key.sign(self._statement(self._rank))
        return signature, self._objection()

    def _statement(self, rank: int) -> bytes:
        return _hash("plait 1 handshake", self._transcript, rank)

    def _objection(self) -> str | None:
        if self._pins is None:
            return None
        for rank, other in enumerate(self.introductions):
            if other.site not in self._pins:
                why = "that site is not among its partners"
            elif other.public_key is None:
                why = "that rank has no key; start its worker with --key"
            elif other.public_key != self._pins[other.site]:
                why = f"its key {other.public_key} is not the one pinned for that site"
            else:
                continue
            return f"site {self._own.site!r} refuses {_name(rank, other)}: {why}"
        return None

    def verify(self, signed: Sequence[tuple[bytes | None, str | None]]) -> None:
        """Check what `sign` gave on each rank. All ranks check it all, so they stop alike."""
        for objection in [self._objection(), *(objection for _, objection in signed)]:
            if objection is not None:
                raise SecurityError(objection)
        for rank, (other, (signature, _)) in enumerate(
            zip(self.introductions, signed, strict=True)
        ):
            if other.public_key is None:
                continue
            try:
                parse_public_key(other.public_key).verify(signature or b"", self._statement(rank))
            except InvalidSignature:
                raise SecurityError(
                    f"{_name(rank, other)} did not sign this handshake with that site's key: "
                    "somebody may be posing as the site"
                ) from None


def _pins(member: Member, partners: Mapping[str, str | Ed25519PublicKey]) -> dict[str, str | None]:
    own = None if member.key is None else format_public_key(member.key)
    return {member.site: own} | {
        site: format_public_key(parse_public_key(key) if isinstance(key, str) else key)
        for site, key in partners.items()
    }
