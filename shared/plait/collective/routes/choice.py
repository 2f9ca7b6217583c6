"""Chooses a group's route.

Each rank's hello carries an *offer* of the routes that it would take. All ranks see the same
offers, so they choose alike. A rank that offers nothing keeps the group on Redis streams.
"""

import os
from collections.abc import Collection, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from itertools import groupby
from typing import Any

from plait.collective.channels import Channels
from plait.collective.communicator import Communicator
from plait.collective.routes.chain import ChainRoute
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
    hosts = _hosts(offers, introductions)
    share = partial(_share_segment, calls, channels, hosts)
    if len(hosts) == 1 < calls.size and (segment := share()):
        return SharedMemoryRoute(segment, channels)
    route: Route = streams
    always = all(other.get("always") for other in offers)
    if all("seats" in other for other in offers) and calls.size >= (2 if always else MIN_RANKS):
        seats = common_seats(other["seats"] for other in offers)
        route = ReducerRoute(streams, channels, seats, always=always)
    if 1 < len(hosts) <= calls.size // 2:
        route = ChainRoute(route, channels, hosts, share)
    return route


def _hosts(offers: Sequence[dict[str, Any]], introductions: Sequence[Introduction]) -> list[range]:
    """The runs of consecutive ranks that can share memory, or none unless all ranks are willing."""
    if not all(other.get("host") for other in offers):
        return []
    places = groupby(range(len(offers)), lambda r: (offers[r]["host"], introductions[r].site))
    runs = [list(ranks) for _, ranks in places]
    return [range(r[0], r[-1] + 1) for r in runs] if max(map(len, runs)) <= MAX_RANKS else []


def _share_segment(calls: Communicator, channels: Channels, hosts: list[range]) -> Segment | None:
    """This rank's host's. None on all ranks if any has failed, for lack of memory or otherwise."""
    [host] = [host for host in hosts if calls.rank in host]
    address, segment, watch = "", None, channels.watch()

    def on_idle(late: Collection[int], silent: float) -> None:
        watch([host[at] for at in late], silent)

    with ExitStack() as stack:
        if calls.rank == host.start:
            with suppress(OSError):
                address = stack.enter_context(new_segment(len(host)))
        if address := calls.handshake("segment", {"address": address})[host.start].head["address"]:
            with suppress(OSError):
                segment = Segment(address, host.index(calls.rank), len(host), on_idle)
                channels.on_close(segment.close)
        posts = calls.handshake("segment", {"is_mapped": segment is not None})
    if segment is not None and not all(head["is_mapped"] for head, _ in posts):
        segment.close()
        return None
    return segment
