"""What Redis sees of a sealed group, and what comes of frames that were tampered with."""

import itertools
import threading

import msgpack
import numpy as np
import pytest
import redis

import plait
from plait.errors import SecurityError
from plait.secure import Member
from plait.secure.session import SessionKeys, StreamCipher
from plait.transport.sealing import Sealer
from plait.transport.server import LocalRedis
from tests.support.proxy import CuttingProxy
from tests.support.ranks import new_name, outcomes_of, run_ranks, sealing

pytestmark = pytest.mark.usefixtures("over_redis")

PLANTED = np.float32(1234.5678)
LONG = 400_000


@pytest.fixture(scope="module")
def url():
    """A single server, since a cluster's other nodes would be reached around a proxy."""
    with LocalRedis() as server:
        yield server.url


def collectives(group):
    for length in (8, LONG):
        x = np.full(length, PLANTED)
        assert (group.all_reduce(x, "max") == PLANTED).all()
        assert (group.all_reduce(None if group.rank else x) == PLANTED).all()
        for received in (group.broadcast(x), group.scatter([x] * 3), *group.all_gather(x)):
            assert (received == PLANTED).all()
            assert received.flags.writeable
            assert received.flags.aligned
    assert group.reveal("a private purpose", "a private word") == ["a private word"] * 3


def tail(group):
    """Rank 2 drains last, so it reads sums that replaced the others' puts."""
    stream, total = plait.Tail(group, "t", LONG), np.zeros(LONG, np.float32)
    for _ in range(6):
        stream.put(np.full(LONG, PLANTED))
        if group.rank < 2:
            stream.drain_into(total)
    stream.finish()
    group.barrier()
    while stream.wait():
        stream.drain_into(total)
    np.testing.assert_allclose(total, 18 * PLANTED, rtol=1e-5)


def matrix(group):
    with plait.ParameterMatrix(group, "m", (6, LONG // 4)) as cells:
        cells.push([group.rank, group.rank + 3], np.full((2, LONG // 4), PLANTED))
        cells.clock()
        assert (cells.pull() == PLANTED).all()


def everything(group):
    for use in (collectives, tail, matrix):
        use(group)


@pytest.mark.parametrize("seal", [True, False])
def test_redis_sees_no_value_head_or_introduction_of_a_sealed_group(url, seal):
    secrets = [PLANTED.tobytes() * 2, b"private purpose", b"private word", b"all_reduce"]
    secrets += [b"private/path.csv", b"private site", b"\xa6notice", b"receipt", b"\xa4left"]
    members = [
        Member("private site", b"job", {"path": "private/path.csv"}, seal=seal and rank == 1)
        for rank in range(3)
    ]
    seen = set()
    with CuttingProxy(url, lambda sent: seen.update(s for s in secrets if s in sent)) as proxy:
        run_ranks(proxy.url, 3, everything, members=members)
    assert seen == (set() if seal else set(secrets))


def test_a_sealed_entry_is_one_msgpack_document(url):
    def body(group):
        group.all_gather("word")
        with redis.Redis.from_url(url) as client:
            [key] = client.keys(f"plait:{group.name}:0:{group.rank}:all:*/collective:*")
            [(_, fields)] = client.xrevrange(key, count=1)
        return msgpack.unpackb(fields[b"f"])

    for document in run_ranks(url, 2, body, members=sealing(2)):
        assert document["head"] == {"sealed": True}
        assert document["size"] == len(document["data"])


@pytest.mark.usefixtures("either_pace")
def test_no_nonce_is_used_twice_under_one_key(redis_url, monkeypatch):
    used, create, seal = [], StreamCipher.__init__, StreamCipher.seal

    def keep_key(cipher, key, label):
        create(cipher, key, label)
        cipher.key = key

    def spy(cipher, number, content):
        used.append((cipher.key, number))
        return seal(cipher, number, content)

    monkeypatch.setattr(StreamCipher, "__init__", keep_key)
    monkeypatch.setattr(StreamCipher, "seal", spy)
    name = new_name()
    for _ in range(2):
        run_ranks(redis_url, 3, everything, name=name, members=sealing(3))
    assert len(set(used)) == len(used) > 200


def test_cut_connections_change_nothing(url):
    writes = itertools.count()

    def body(group):
        everything(group)
        return group.secure_sum(np.arange(LONG) / 8).tolist()

    def should_cut(request):
        is_sealed = b"XADD" in request and b"sealed" in request
        return is_sealed and next(writes) % 11 == 0

    with CuttingProxy(url, should_cut) as proxy:
        totals = run_ranks(proxy.url, 3, body, members=sealing(3))
    assert proxy.cuts > 5
    assert totals == [(np.arange(LONG) * 3 / 8).tolist()] * 3


def flip_a_bit(at):
    def tamper(seal, channel, stream, number, frame):
        entry = bytearray(b"".join(seal(channel, stream, number, frame)))
        entry[at] ^= 1
        return bytes(entry)

    return tamper


def sealed_for(**changes):
    """A real frame of the group, as if Redis had moved it here from another place."""

    def tamper(seal, channel, stream, number, frame):
        place = {"channel": channel, "number": number} | changes
        stream = stream._replace(**{k: v for k, v in changes.items() if k in stream._fields})
        return b"".join(seal(place["channel"], stream, place["number"], frame))

    return tamper


def under_another_key(seal, channel, stream, number, frame):
    keys = SessionKeys(stream.writer, dict.fromkeys(range(3), b"other"), b"other", b"")
    return b"".join(Sealer(keys).seal(channel, stream, number, frame))


TAMPERINGS = {
    "altered data": flip_a_bit(-20),
    "altered preamble": flip_a_bit(2),
    "replayed": sealed_for(number=0),
    "of another channel": sealed_for(channel="other"),
    "of another lane": sealed_for(lane=99),
    "for another reader": sealed_for(reader=2),
    "of another group": under_another_key,
    "not sealed": lambda seal, channel, stream, number, frame: frame,
    "empty": lambda *_: b"",
}
PLACES = {
    "a small collective": (collectives, "collective", None),
    "a chunk for one rank": (collectives, "collective", 0),
    "a tail's put": (tail, "tail/t/puts", None),
    "a tail's merged puts": (tail, "tail/t/sums", None),
    "a tail's status": (tail, "tail/t/notices", None),
    "a matrix's message": (matrix, "matrix.m", 0),
}


@pytest.mark.parametrize(
    ("how", "where"),
    [(how, "a small collective") for how in TAMPERINGS]
    + [(how, where) for how in ("altered data", "replayed") for where in list(PLACES)[1:]],
)
def test_a_frame_that_was_tampered_with_stops_every_rank(redis_url, monkeypatch, how, where):
    use, channel, reader = PLACES[where]
    seal, is_tampering = Sealer.seal, threading.local()

    def hub(sealer, on, stream, number, *frame):
        if (on, stream.writer, stream.reader) != (channel, 1, reader) or vars(is_tampering):
            return seal(sealer, on, stream, number, *frame)
        is_tampering.now = True
        entry = TAMPERINGS[how](sealer.seal, on, stream, number, b"".join(frame))
        del is_tampering.now
        return [b"", entry]

    monkeypatch.setattr(Sealer, "seal", hub)

    def body(group):
        use(group)
        group.barrier()

    for outcome in outcomes_of(redis_url, 3, body, members=sealing(3)):
        assert isinstance(outcome, SecurityError)
        assert f"from rank 1 on channel {channel!r} was rejected" in str(outcome)


def test_a_rank_cannot_open_what_two_others_send_each_other(redis_url):
    keys = run_ranks(redis_url, 3, lambda g: g.channels.membership.session, secure=True)
    sealed = keys[0].cipher("c", 0, 1, 0).seal(1, b"for rank 1")
    assert keys[1].cipher("c", 0, 1, 0).open(1, sealed) == b"for rank 1"
    assert keys[2].cipher("c", 0, 1, 0).open(1, sealed) is None


def test_a_sealed_group_still_names_the_rank_that_failed(redis_url):
    def body(group):
        if group.rank == 1:
            raise KeyError("a cell")
        group.barrier()

    outcomes = outcomes_of(redis_url, 3, body, members=sealing(3))
    assert [str(outcomes[rank]).endswith("raised KeyError") for rank in (0, 2)] == [True, True]
