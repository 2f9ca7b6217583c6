from collections import Counter
from dataclasses import replace

from hypothesis import given
from hypothesis import strategies as st

from plait_coordinator.lifecycle.events import Placed
from plait_coordinator.placement import Offer, Planner, Requirements


def place(demands, offers):
    return list(map(Planner(offers).place, demands))


def offer(worker, site, slots=1, busy=0, version="1", refused=()):
    return Offer(worker, site, slots, busy, {"fit": version}, frozenset(refused))


def demand(*sites):
    return Requirements("fit", sites)


def test_a_job_that_can_run_anywhere_asks_for_approval_only_if_it_must():
    offers = [offer("w1", "a"), replace(offer("w2", "b"), needs_approval=True)]
    assert place([demand(None)], offers) == [Placed((("w1", "a"),))]
    both = demand(None, None)
    assert reasons(*place([both], offers)) == ["site 'b' has yet to give its approval"]
    assert isinstance(*place([replace(both, approved_at=frozenset("b"))], offers), Placed)


def reasons(answer):
    return [awaited.reason for awaited in answer]


@given(
    st.lists(st.tuples(st.sampled_from("ab"), st.integers(1, 3), st.integers(0, 3)), max_size=5),
    st.lists(st.lists(st.sampled_from("abc"), min_size=1, max_size=4), max_size=5),
)
def test_a_job_gets_all_its_seats_at_its_sites_or_a_reason(workers, jobs):
    offers = [
        offer(f"w{n}", site, slots, min(busy, slots))
        for n, (site, slots, busy) in enumerate(workers)
    ]
    taken = Counter()
    for sites, answer in zip(jobs, place([demand(*sites) for sites in jobs], offers), strict=True):
        if isinstance(answer, Placed):
            assert [site for _, site in answer.slots] == sites
            taken.update(answer.slots)
        else:
            assert answer
            assert all(repr(awaited.site) in awaited.reason for awaited in answer)
    assert all(taken[o.worker, o.site] <= o.slots - o.busy for o in offers)
    assert set(taken) <= {(o.worker, o.site) for o in offers}


def test_small_jobs_do_not_starve_a_large_one_that_came_first():
    large, small = place([demand("a", "a"), demand("a")], [offer("w", "a", slots=2, busy=1)])
    assert reasons(large) == reasons(small) == ["site 'a' is busy: the job needs 1 slot more there"]


def test_a_job_that_could_not_start_on_an_idle_cluster_is_in_nobodys_way():
    offline, huge, small = place(
        [demand("a", "b"), demand("a", "a"), demand("a")], [offer("w", "a")]
    )
    assert reasons(offline) == ["site 'b' has no worker online"]
    assert reasons(huge) == ["site 'a' has 1 slot and the job needs 2; add workers or slots"]
    assert small == Placed((("w", "a"),))


def test_ranks_never_run_different_versions_of_an_algorithm():
    offers = [offer("old", "a"), offer("b", "b", version="2")]
    (mixed,) = place([demand("a", "b")], offers)
    assert "different versions of 'fit': 1 at site 'a', 2 at site 'b'" in mixed[0].reason
    (same,) = place([demand("a", "b")], [*offers, offer("new", "a", version="2")])
    assert same == Placed((("new", "a"), ("b", "b")))


def test_a_job_without_data_spreads_over_the_workers_that_allow_it():
    offers = [offer("strict", "a", 9, refused=["fit"]), offer("x", "b", 2), offer("y", "c", 2)]
    assert place([demand(None, None)], offers) == [Placed((("x", "b"), ("y", "c")))]


def test_a_job_says_that_it_waits_for_a_worker_without_a_route():
    planner = Planner([offer("w1", "a")], without_route={"a", "b"})
    [reason] = reasons(planner.place(demand("a", "b")))
    assert reason.startswith("site 'b' has a worker with no route to Redis")
    assert planner.place(demand("a")) == Placed((("w1", "a"),))
