"""The hooks that `init_process_group` and `new_group` call, to make a store and process groups.

The ranks join one Plait group at the URL. It holds the store and is the default process group.
Each further process group is another Plait group, whose name includes the first one's run id.
"""

import atexit
import os
import sys
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore
from torch.distributed.rendezvous import register_rendezvous_handler

from plait.collective import Group, join
from plait.errors import InputError, UsageError
from plait.torch import frameworks
from plait.torch.backend import NAME, ProcessGroup
from plait.torch.store import RedisStore
from plait.transport.urls import TUNNEL_SCHEMES

_FORM = 'init_method="redis://HOST:PORT/NAME"'


class InitMethod(NamedTuple):
    url: str
    name: str
    rank: int
    size: int


def parse(init_method: str) -> InitMethod:
    """torch puts a rank and a world size that were given as arguments into the query."""
    parts = urlsplit(init_method)
    query = dict(parse_qsl(parts.query))
    # The coordinator's URL may have a path of its own, before the name.
    is_tunnel = init_method.startswith(TUNNEL_SCHEMES)
    prefix, _, path = parts.path.rstrip("/").rpartition("/") if is_tunnel else ("", "", parts.path)
    if not (name := unquote(path.strip("/"))):
        raise InputError("the URL must end in a name for the run, as in redis://HOST:PORT/NAME")

    def number(argument: str) -> int:
        given = query.pop(argument, os.environ.get(argument.upper()))
        if given is None:
            raise InputError(f"set {argument.upper()}, or pass {argument}= to init_process_group")
        try:
            return int(given)
        except ValueError:
            raise InputError(f"{argument.upper()} must be a whole number, not {given!r}") from None

    rank, size = number("rank"), number("world_size")
    return InitMethod(
        parts._replace(path=prefix, query=urlencode(query)).geturl(), name, rank, size
    )


def _seconds(timeout: timedelta) -> float | None:
    return timeout.total_seconds() or None


def _at_exit(close: Callable[[BaseException | None], None], *kept: object) -> Callable[[], None]:
    """Close when a script ends without `destroy_process_group`, and tell the others if it raised.

    It also keeps the `kept` objects alive, since torch's C++ references to them do not.
    """
    owner = os.getpid()

    def leave(*_: object) -> None:
        if os.getpid() == owner:  # a forked child must not leave in its parent's name
            close(None if hasattr(sys, "ps1") else getattr(sys, "last_value", None))

    atexit.register(leave, *kept)
    return lambda: atexit.unregister(leave)


def open_store(run: InitMethod, timeout: timedelta) -> RedisStore:
    """Join the run's first group."""
    group = join(run.url, run.name, rank=run.rank, size=run.size, timeout=_seconds(timeout))
    store = RedisStore(run.url, group)
    _at_exit(group.channels.close, store)
    return store


def _meet(
    init_method: str, timeout: timedelta = dist.constants.default_pg_timeout, **_: Any
) -> Iterator[tuple[RedisStore, int, int]]:
    run = parse(init_method)
    store = open_store(run, timeout)
    stop = frameworks.check_optimizers(run.rank, run.size, is_launched=False)
    store.group.channels.on_close(stop)
    yield store, run.rank, run.size


def _join_subgroup(store: RedisStore, options: Any) -> Group:
    world = store.group
    name = f"{world.name}/{world.channels.membership.keys.run}/{options.group_id}"
    # Joining cannot tell a rank that is late from one that has died, and the store can.
    store.set(f"{name}/{world.rank}", b"")
    for rank in options.global_ranks_in_group:
        store.wait_for([f"{name}/{rank}"], options.timeout, [rank])
    rank, size = options.group_rank, options.group_size
    return join(store.url, name, rank=rank, size=size, timeout=_seconds(options.timeout))


def _create(options: Any, _: object) -> ProcessGroup:
    store = options.store
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    if not isinstance(store, RedisStore):
        raise UsageError(f"the {NAME} backend needs init_process_group to be given {_FORM}")
    group = _join_subgroup(store, options) if options.global_ranks_in_group else store.group

    def leave(error: BaseException | None) -> None:
        forget()
        group.channels.close(error)

    created = ProcessGroup(group, on_close=leave)
    forget = _at_exit(created.close)
    return created


def _close_on_destroy() -> None:
    """In torch 2.6, `destroy_process_group` tells no backend but NCCL."""
    c10d: Any = dist.distributed_c10d
    shut_down_nccl = c10d._shutdown_backend

    def shut_down(group: dist.ProcessGroup) -> None:
        if isinstance(group, ProcessGroup):
            group.shutdown()
        else:
            shut_down_nccl(group)

    c10d._shutdown_backend = shut_down


def register() -> None:
    if hasattr(dist.distributed_c10d, "_shutdown_backend"):
        _close_on_destroy()
    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda"])
    for scheme in ("redis", "rediss", "plait+http", "plait+https"):
        register_rendezvous_handler(scheme, _meet)  # type: ignore[no-untyped-call]
