"""The first calls of a group, in which its ranks introduce themselves and may agree on keys.

`plait.secure.handshake` says what the messages hold. This module sends them.
"""

from collections.abc import Sequence
from contextlib import suppress

from plait.collective import exchange
from plait.collective.communicator import Communicator
from plait.collective.exchange import Payload
from plait.collective.membership import Membership
from plait.collective.routes.streams import StreamRoute
from plait.errors import MismatchError, SecurityError
from plait.secure.handshake import Handshake, Introduction, check_same_job

_SEALED_JOIN = "join with sealing"


def _in_the_open(calls: Communicator, own: Introduction) -> list[Introduction]:
    # A rank with nothing else to say sends a bare flag, which is what every release understands.
    is_anonymous = own == Introduction(own.is_near)
    posts = exchange.gather(calls, "join", Payload.of(own.is_near if is_anonymous else own.pack()))
    values = [post.value() for post in posts]
    return [Introduction.unpack(v) if isinstance(v, bytes) else Introduction(v) for v in values]


def _sealed(
    calls: Communicator,
    streams: StreamRoute,
    membership: Membership,
    handshake: Handshake,
    is_near: bool,
) -> list[Introduction]:
    try:
        own = handshake.seal_introduction(membership.offers, is_near)
    except SecurityError:
        # Leaving deletes this rank's hello, so first wait until the others have read it.
        with suppress(MismatchError):
            calls.handshake(_SEALED_JOIN, {})
        raise
    posts = calls.handshake(_SEALED_JOIN, {}, own)
    session = handshake.open_introductions([bytes(post.data) for post in posts])
    streams.seal_with(membership.use_keys(session))
    return handshake.introductions


def introduce(
    calls: Communicator, streams: StreamRoute, membership: Membership, handshake: Handshake
) -> Sequence[Introduction]:
    """Every rank's introduction. If any asked for sealing, `membership` has keys afterwards."""
    is_near = all(shard.is_near() for shard in membership.shards)
    is_sealed = any(offer.get("seal") for offer in membership.offers)
    calls.number += 1
    try:
        if is_sealed:
            introductions = _sealed(calls, streams, membership, handshake, is_near)
        else:
            introductions = _in_the_open(calls, handshake.introduction(is_near))
    except MismatchError:
        raise SecurityError(
            "the ranks disagree on whether the group is sealed: "
            "a message of the handshake was altered on its way"
        ) from None
    check_same_job(introductions)
    if is_sealed and any(introduction.has_partners for introduction in introductions):
        posts = exchange.gather(calls, "signatures", Payload.of(handshake.sign()))
        handshake.verify([post.value() for post in posts])
    return introductions
