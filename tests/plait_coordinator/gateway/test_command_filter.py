import pytest
from hypothesis import given
from hypothesis import strategies as st
from redis.connection import Connection

from plait.transport.tunnel.multiplexer import ProtocolError
from plait_coordinator.gateway.commands import CommandFilter


def packed(*words):
    return b"".join(Connection().pack_command(*words))


def through(commands, data, size):
    pieces = (memoryview(data)[at : at + size] for at in range(0, len(data), size))
    return b"".join(commands.feed(piece) for piece in pieces)


ARGUMENTS = st.binary(max_size=40) | st.just(packed("AUTH", "x")) | st.just(bytes(3000))


@given(st.lists(st.lists(ARGUMENTS, max_size=4), max_size=6), st.integers(1, 4000))
def test_commands_pass_unchanged_however_they_are_cut_and_whatever_they_hold(calls, size):
    data, commands = b"".join(packed("XADD", *call) for call in calls), CommandFilter(b":{g.*}")
    assert through(commands, data, size) == data
    assert commands.commands == len(calls)


@pytest.mark.parametrize("size", [1, 7, 1000])
@pytest.mark.parametrize(
    "refused",
    [
        packed("AUTH", "default", "x"),
        packed("hello", 2, "AUTH", "default", "x"),
        packed("ReSeT"),
        b"AUTH default x\r\nPING\r\nPING\r\n",
        b"*1\r\n$5\r\nRESET\r\n".replace(b"$5", b"$05"),
        b"*0\r\n" + packed("RESET"),
        packed(b"RESET\0"),
        packed("SCAN", 0) + packed("PING") * 4,
        packed("SCAN", 0, "MATCH", "*[*", "COUNT", 9),
        packed("SCAN", 0, "MATCH", "a*", "MATCH", 9),
    ],
)
def test_no_byte_of_a_login_or_of_a_scan_for_other_keys_reaches_redis(refused, size):
    data, commands, passed = packed("PING") + refused, CommandFilter(b":{g.*}"), []
    pieces = (data[at : at + size] for at in range(0, len(data), size))
    with pytest.raises(ProtocolError):
        passed.extend(map(commands.feed, pieces))
    assert packed("PING").startswith(b"".join(passed))


@pytest.mark.parametrize("size", [1, 7, 1000])
def test_a_scan_is_narrowed_to_the_tokens_keys(size):
    def commands(pattern):
        return packed("SCAN", 17, "MATCH", pattern, "COUNT", 2000) + packed("PING")

    assert through(CommandFilter(b":{g.*}"), commands("a:*"), size) == commands("a:*:{g.*}")
