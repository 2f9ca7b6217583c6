"""Hosts on links of a given speed, all on this machine.

Each host is a network namespace with one link to a bridge, which is in a namespace of its own, so
nothing here is joined to the machine's network. A link is shaped at both of its ends. The
namespaces have no names: each is held by a process that waits on a pipe from this one, so even when
this one is killed they go with the last process that runs there. It needs Linux, root, iproute2 and
util-linux.
"""

import ctypes
import json
import os
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

INTERFACE = "eth0"
_CLONE_NEWNET = 0x40000000
_BURST_SECONDS = 0.001
_MIN_BURST_BYTES = 4096


class LinkError(RuntimeError):
    """This machine cannot make the hosts."""


def _set_namespace(descriptor: int) -> None:
    if ctypes.CDLL(None, use_errno=True).setns(descriptor, _CLONE_NEWNET):
        raise LinkError(f"cannot enter a network namespace: {os.strerror(ctypes.get_errno())}")


@dataclass(frozen=True)
class Host:
    """It may be passed to other processes, and is of use until the block that made it ends."""

    address: str
    pid: int

    def command(self, *words: object) -> list[str]:
        """The command line that runs `words` on this host, in a process that ends with them."""
        return ["nsenter", f"--net=/proc/{self.pid}/ns/net", *map(str, words)]

    def run(self, *words: object) -> str:
        done = subprocess.run(self.command(*words), capture_output=True, text=True)
        if done.returncode:
            raise LinkError(f"{' '.join(map(str, words))} failed: {done.stderr.strip()}")
        return done.stdout

    @contextmanager
    def entered(self) -> Iterator[None]:
        """The sockets, threads and processes that this thread makes meanwhile are on the host."""
        with (
            Path("/proc/thread-self/ns/net").open() as before,
            Path(f"/proc/{self.pid}/ns/net").open() as inside,
        ):
            _set_namespace(inside.fileno())
            try:
                yield
            finally:
                _set_namespace(before.fileno())

    def bytes_sent(self) -> int:
        """All that the host has put on its link, with the packets' headers."""
        [shaper] = json.loads(self.run("tc", "-s", "-j", "qdisc", "show", "dev", INTERFACE))
        return int(shaper["bytes"])


@contextmanager
def _namespace(address: str) -> Iterator[Host]:
    keeper = ["unshare", "--net", "sh", "-c", "echo ready; read -r _"]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(keeper, text=True, **pipes) as process:
        try:
            # Until it answers it may still be in the machine's own namespace.
            if process.stdout.readline() != "ready\n":
                raise LinkError(f"cannot make a network namespace: {process.stderr.read().strip()}")
            yield Host(address, process.pid)
        finally:
            process.kill()


def _shape(host: Host, interface: str, megabits: float) -> None:
    rate = round(megabits * 1e6)
    # A burst passes unshaped, so a large one would flatter whatever sends small messages.
    burst = max(round(rate / 8 * _BURST_SECONDS), _MIN_BURST_BYTES)
    # The shaper would cut a larger packet into frames, and the cores, not the links, be the limit.
    host.run("ip", "link", "set", interface, "gso_max_size", min(burst // 2, 1 << 16))
    shaper = ("tbf", "rate", f"{rate}bit", "burst", burst, "latency", "200ms")
    host.run("tc", "qdisc", "add", "dev", interface, "root", *shaper)


@contextmanager
def hosts(megabits: Mapping[str, float]) -> Iterator[dict[str, Host]]:
    """A host for each name, at that many Mbit/s each way. The caller ends what it runs there."""
    with ExitStack() as stack:
        switch = stack.enter_context(_namespace(""))
        switch.run("ip", "link", "add", "bridge0", "up", "type", "bridge")
        made = {}
        for number, (name, speed) in enumerate(megabits.items(), 1):
            # 198.18.0.0/15 is set aside for benchmarks.
            host = made[name] = stack.enter_context(_namespace(f"198.18.0.{number}"))
            port, far_end = f"port{number}", ("peer", "name", INTERFACE, "netns", host.pid)
            switch.run("ip", "link", "add", port, "type", "veth", *far_end)
            switch.run("ip", "link", "set", port, "master", "bridge0", "up")
            host.run("ip", "address", "add", f"{host.address}/24", "dev", INTERFACE)
            for interface in ("lo", INTERFACE):
                host.run("ip", "link", "set", interface, "up")
            _shape(switch, port, speed)
            _shape(host, INTERFACE, speed)
        yield made
