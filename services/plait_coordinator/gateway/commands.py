"""Follows the commands that pass through a pipe, so that a site cannot change its Redis user.

The gateway logs in for each pipe, and Redis then enforces that user's rights. But Redis lets any
user log in again, and needs no password for its default user unless one was set. So the commands
that log in are refused here. Only the start of each argument is read, never an array's data.
"""

import re

from plait.transport.resp import command
from plait.transport.tunnel.multiplexer import ProtocolError

_LOGINS = (b"AUTH", b"HELLO", b"RESET")
_START = re.compile(rb"\*([1-9]\d{0,6})\r\n\$([1-9]\d?)\r\n([A-Za-z_.]+)\r\n")
_LENGTH = re.compile(rb"\$(0|[1-9]\d{0,9})\r\n")
# A pattern without [ or \ cannot swallow what is appended to it.
_SCAN = re.compile(
    rb"\*(?:4|(?P<has_count>6))\r\n\$4\r\nSCAN\r\n\$\d+\r\n(?P<cursor>\d+)\r\n"
    rb"\$5\r\nMATCH\r\n\$\d+\r\n(?P<pattern>[^\r\[\\]*\*)\r\n"
    rb"(?(has_count)\$5\r\nCOUNT\r\n\$\d+\r\n(?P<count>\d+)\r\n)"
)
_MAX_HELD_BYTES = 8192


class CommandFilter:
    """One for each pipe. `commands` counts the commands that have begun.

    SCAN shows the names of keys that a user may not read. With a `scan_suffix`, it finds only keys
    that end in that pattern.
    """

    def __init__(self, scan_suffix: bytes | None = None) -> None:
        self.commands = 0
        self._scan_suffix = scan_suffix
        self._held = b""
        self._arguments_left = self._bytes_left = 0

    def feed(self, received: bytes | memoryview) -> bytes | memoryview:
        """The bytes to send to Redis. An incomplete line is held back until the rest has come."""
        if self._bytes_left >= len(received):
            self._bytes_left -= len(received)
            return received
        data, at, self._bytes_left = self._held + received, self._bytes_left, 0
        while at < len(data):
            if self._arguments_left:
                if not (found := _LENGTH.match(data, at)):
                    return self._hold(data, at, lines=1)
                self._arguments_left -= 1
                at = found.end() + int(found[1]) + 2
                continue
            if not (found := _START.match(data, at)):
                return self._hold(data, at, lines=3)
            if (name := found[3].upper()) in _LOGINS or int(found[2]) != len(name):
                raise ProtocolError
            if name == b"SCAN" and self._scan_suffix is not None:
                if not (scan := _SCAN.match(data, at)):
                    return self._hold(data, at, lines=1 + 2 * int(found[1]))
                pattern, count = scan["pattern"] + self._scan_suffix, scan["count"] or b"10"
                narrowed = command(name, scan["cursor"], b"MATCH", pattern, b"COUNT", count)
                data, at = data[:at] + narrowed + data[scan.end() :], at + len(narrowed)
            else:
                self._arguments_left, at = int(found[1]) - 1, found.end()
            self.commands += 1
        self._held, self._bytes_left = b"", at - len(data)
        return data

    def _hold(self, data: bytes, at: int, lines: int) -> bytes:
        """Keep what starts at `at`, unless it has all of its `lines` and so is malformed."""
        self._held = data[at:]
        if len(self._held) > _MAX_HELD_BYTES or self._held.count(b"\n") >= lines:
            raise ProtocolError
        return data[:at]
