"""Who may join a group: jobs' digests, pinned partners, and a hub that meddles with the keys."""

from dataclasses import replace

import pytest

import plait
from plait.collective import rendezvous
from plait.collective.communicator import Communicator
from plait.errors import InputError, SecurityError
from plait.secure import Member, SiteKey, format_public_key, handshake
from tests.support.ranks import outcomes_of, run_ranks, sealing

KEYS = {site: SiteKey.generate() for site in "abc"}
PINS = {site: format_public_key(key) for site, key in KEYS.items()}


def signing(**changes):
    """Three sites with keys, of which only the first has pinned its partners."""
    members = {site: Member(site, b"job", {"path": site}, key=key) for site, key in KEYS.items()}
    members["a"] = replace(members["a"], partners={site: PINS[site] for site in "bc"})
    return [replace(member, **changes.get(site, {})) for site, member in members.items()]


def assert_none_joins(url, members, says):
    for outcome in outcomes_of(url, len(members), lambda _: "joined", members=members):
        assert isinstance(outcome, SecurityError), outcome
        assert says in str(outcome)


@pytest.mark.parametrize(
    ("members", "has_keys", "rounds"),
    [
        (signing(a={"partners": None}), False, 1),
        (signing(a={"partners": None}, c={"seal": True}), True, 1),
        (signing(), True, 2),
    ],
)
def test_ranks_learn_of_each_other_and_only_signatures_cost_a_round(
    redis_url, monkeypatch, members, has_keys, rounds
):
    calls, shake = [], Communicator.handshake
    monkeypatch.setattr(Communicator, "handshake", lambda *a: calls.append(a[1]) or shake(*a))
    found = run_ranks(redis_url, 3, lambda group: (group.members, group.has_keys), members=members)
    assert found == [([(site, {"path": site}) for site in "abc"], has_keys)] * 3
    assert len(calls) == 3 * rounds


def test_a_shared_key_is_the_same_on_all_ranks_and_new_for_each_label_and_run(redis_url):
    def body(group):
        return group.shared_key("levels"), group.shared_key("other")

    first, second = (run_ranks(redis_url, 3, body, secure=True) for _ in range(2))
    assert len(set(first)) == len(set(second)) == 1
    assert [len(key) for key in {*first[0], *second[0]}] == [32] * 4


@pytest.mark.parametrize("partners", [None, PINS])
def test_ranks_that_were_given_different_jobs_all_stop(redis_url, partners):
    members = signing(a={"partners": partners}, b={"job": b"\xab\xcd"})
    assert_none_joins(redis_url, members, "; digest abcd at rank 1 (site 'b')")


@pytest.mark.parametrize(
    ("change", "says"),
    [
        ({"site": "d"}, "site 'a' refuses rank 2 (site 'd'): that site is not among its partners"),
        ({"key": SiteKey.generate()}, "is not the one pinned for that site"),
        ({"key": KEYS["b"]}, "is not the one pinned for that site"),
        ({"site": "a"}, "is not the one pinned for that site"),
        ({"key": None}, "site 'a' refuses rank 2 (site 'c'): that rank has no key"),
    ],
)
def test_a_site_that_is_not_pinned_stops_every_rank(redis_url, change, says):
    assert_none_joins(redis_url, signing(c=change), says)


def test_no_partners_at_all_is_not_the_same_as_no_pinning(redis_url):
    assert_none_joins(redis_url, signing(a={"partners": {}}), "not among its partners")


def test_claiming_a_pinned_public_key_does_not_do_without_its_private_half(redis_url, monkeypatch):
    impostor = SiteKey.generate()
    monkeypatch.setattr(
        handshake,
        "format_public_key",
        lambda k: PINS["c"] if k is impostor else format_public_key(k),
    )
    assert_none_joins(redis_url, signing(c={"key": impostor}), "rank 2 (site 'c') did not sign")


def test_a_signature_from_another_run_is_refused(redis_url, monkeypatch):
    signatures, sign = {}, handshake.Handshake.sign
    monkeypatch.setattr(
        handshake.Handshake, "sign", lambda h: signatures.setdefault(h._rank, sign(h))
    )
    run_ranks(redis_url, 3, lambda _: None, members=signing(), name="again")
    del signatures[0], signatures[1]
    outcomes = outcomes_of(redis_url, 3, lambda _: None, members=signing(), name="again")
    assert ["(site 'c') did not sign" in str(outcome) for outcome in outcomes] == [True] * 3


def alter_offers(monkeypatch, alter):
    """Play a Redis that changes the offers in the hellos."""
    post = rendezvous.queue_post

    def hub(batch, key, frame, **options):
        head = rendezvous.frames.decode(frame).head
        if "offer" in head:
            alter(head["offer"])
            frame = rendezvous.frames.encode_preamble(head, 0)
        post(batch, key, frame, **options)

    monkeypatch.setattr(rendezvous, "queue_post", hub)


def test_a_hub_cannot_switch_sealing_off(redis_url, monkeypatch):
    alter_offers(monkeypatch, lambda offer: offer.update(seal=False))
    members = [Member("a", b"job", seal=True), Member("b", b"job"), Member("c", b"job")]
    assert_none_joins(redis_url, members, "disagree on whether the group is sealed")
    assert_none_joins(redis_url, sealing(3), "was altered on its way")


@pytest.mark.parametrize(
    ("key", "says"),
    [(b"\x09" * 32, "was altered on its way"), (bytes(32), "no usable key"), (None, "no usable")],
)
def test_a_hub_that_swaps_public_keys_stops_every_rank(redis_url, monkeypatch, key, says):
    alter_offers(monkeypatch, lambda offer: offer.update(key=key))
    assert_none_joins(redis_url, sealing(3), says)


@pytest.mark.parametrize("bad", [{"about": {"x": object()}}, {"partners": {"b": "ed25519:12"}}])
def test_a_bad_member_is_refused_before_redis_is_reached(redis_url, bad):
    with pytest.raises(InputError, match=r"plain data|64 hexadecimal digits"):
        plait.join(redis_url, "g", rank=0, size=2, member=Member("a", b"job", **bad))
