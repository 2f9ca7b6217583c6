"""Chooses a group's route.

Each rank's hello carries an *offer* of the routes that it would take. All ranks see the same
offers, so they choose alike. A rank that offers nothing keeps the group on Redis streams.
"""

import os
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any

from plait.collective.channels import Channels
from plait.collective.communicator import Communicator
from plait.collective.routes.pipeline import network_lag
from plait.collective.routes.reducers import MIN_RANKS, ReducerRoute, common_seats
from plait.collective.routes.route import Route
from plait.collective.routes.segment import MAX_RANKS, Segment, host_id, new_segment
from plait.collective.routes.shared_memory import SharedMemoryRoute
from plait.collective.routes.streams import StreamRoute
from plait.errors import InputError
from plait.secure.handshake import Introduction, Member
from plait.transport.keys import Keys


def _setting(variable: str, *values: str) -> str:
    if (value := os.environ.get(variable) or values[0]) not in values:
        raise InputError(f"{variable} must be one of {', '.join(values)}, not {value!r}")
    return value


def offer(keys: Keys, member: Member, shared_memory: bool) -> dict[str, Any]:
    """What this rank adds to its hello."""
    offered: dict[str, Any] = {}
    if _setting("PLAIT_SHARED_MEMORY", "on", "off") == "on" and shared_memory:
        offered["host"] = host_id(keys.group, keys.attempt, member.site)
    # A site that pins its partners does not trust the hub, and could not tell a false total.
    reducers = _setting("PLAIT_REDUCERS", "auto", "off", "always")
    if reducers != "off" and member.partners is None:
        offered |= {"seats": [], "always": reducers == "always"}
    return offered


def choose(
    calls: Communicator,
    streams: StreamRoute,
    channels: Channels,
    introductions: Sequence[Introduction],
) -> Route:
    """All ranks call it together, once they have been introduced over `streams`."""
    offers = channels.membership.offers
    if all(other.is_near for other in introductions):
        streams.pipeline.lag = 0
    else:
        streams.pipeline.lag = network_lag(calls.size, channels.membership.longest_round_trip)
    places = {(o.get("host"), other.site) for o, other in zip(offers, introductions, strict=True)}
    is_one_host = len(places) == 1 and offers[0].get("host") and 1 < calls.size <= MAX_RANKS
    if is_one_host and (segment := _share_segment(calls, channels)):
        return SharedMemoryRoute(segment, channels)
    always = all(other.get("always") for other in offers)
    if all("seats" in other for other in offers) and calls.size >= (2 if always else MIN_RANKS):
        seats = common_seats(other["seats"] for other in offers)
        return ReducerRoute(streams, channels, seats, always=always)
    return streams


def _share_segment(calls: Communicator, channels: Channels) -> Segment | None:
    """None on all ranks if any has failed to get it, for lack of memory or any other reason."""
    address, segment = "", None
    with ExitStack() as stack:
        if calls.rank == 0:
            with suppress(OSError):
                address = stack.enter_context(new_segment(calls.size))
        if not (address := calls.handshake("segment", {"address": address})[0].head["address"]):
            return None
        with suppress(OSError):
            segment = Segment(address, calls.rank, calls.size, channels.watch())
            channels.on_close(segment.close)
        posts = calls.handshake("segment", {"is_mapped": segment is not None})
    if segment is not None and not all(head["is_mapped"] for head, _ in posts):
        segment.close()
        return None
    return segment
