"""Any order of the ranks' Redis commands gives each consumer the whole sum.

Each rank's puts and drains run in threads that stop before every command until they are given a
turn. So a consumer freezes at any point of a drain while a producer merges, and the reverse.
"""

import threading
from collections import Counter
from queue import SimpleQueue

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from plait.tail import Update, chunks, collapse, producer
from plait.tail.chunks import TailStreams
from plait.tail.status import StatusBoard
from plait.transport.writer import StreamWriter
from tests.support.ranks import new_name
from tests.support.tails import held_by_redis, open_tails

SIZE = 12


class Actor(threading.Thread):
    """Repeats an action, one command a turn."""

    def __init__(self, action):
        super().__init__(daemon=True)
        self.action, self.is_stopping = action, False
        self.turns, self.outcomes = SimpleQueue(), SimpleQueue()
        self.start()
        self.outcomes.get()

    def run(self):
        try:
            while self.pause() or not self.is_stopping:
                self.action()
        except Exception as error:
            self.outcomes.put(error)
        else:
            self.outcomes.put(None)

    def pause(self):
        if not self.is_stopping:
            self.outcomes.put(None)
            self.turns.get()

    def turn(self):
        self.turns.put(None)
        if error := self.outcomes.get(timeout=20):
            raise error

    def stop(self):
        self.is_stopping = True
        self.turn()


@pytest.fixture
def in_turns(monkeypatch):
    def paused(command):
        def call(*arguments, **options):
            if isinstance(actor := threading.current_thread(), Actor):
                actor.pause()
            return command(*arguments, **options)

        return call

    def settled(writer, *arguments, send=StreamWriter.send, **options):
        number = send(writer, *arguments, **options)
        writer.wait_for_acks()
        return number

    for owner, names in {
        StatusBoard: ["refresh", "post"],
        TailStreams: ["append", "fetch", "delete"],
    }.items():
        for name in names:
            monkeypatch.setattr(owner, name, paused(getattr(owner, name)))
    monkeypatch.setattr(StreamWriter, "send", settled)
    monkeypatch.setattr(producer, "_PERIOD_SECONDS", 3600)
    # Entries of two chunks, fetched one at a time, and merges of small entries too.
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 32)
    monkeypatch.setattr(chunks, "_MAX_PAGE_CHUNKS", 1)
    monkeypatch.setattr(collapse, "MAX_WAITING", 4)


def play(url, schedule, seed):
    rng, total, got = np.random.default_rng(seed), np.zeros(SIZE), np.zeros((3, SIZE))

    def produce(tail):
        update = rng.integers(-9, 10, SIZE) * (rng.random(SIZE) < rng.choice([0.1, 1]))
        tail.put(Update.sum([Update.dense(np.float32(update))], SIZE))
        total[:] += update
        puts[tail] += 1

    def consume(rank):
        due = puts.total()
        drained[rank] += tails[rank].drain_into(got[rank])
        assert drained[rank] >= due

    puts, drained, name = Counter(), Counter(), new_name()
    with open_tails(url, 3, SIZE, name=name, producers=[0, 1]) as tails:
        actors = [Actor(lambda tail=tail: produce(tail)) for tail in tails[:2]]
        actors += [Actor(lambda rank=rank: consume(rank)) for rank in range(3)]
        for actor, turns in schedule:
            for _ in range(turns):
                actors[actor].turn()
        for actor in actors[:2]:
            actor.stop()
        # Every consumer now stands still, wherever it is in a drain.
        for _ in range(12):
            produce(tails[0])
        held = tails[0].stats.stored_entries
        for _ in range(12):
            produce(tails[0])
        assert tails[0].stats.stored_entries < held + collapse.MAX_WAITING
        for rank, consumer in enumerate(actors[2:]):
            consumer.stop()
            consume(rank)
        assert_array_equal(got, [total] * 3)
        assert [tail.stats.stored_entries for tail in tails] == [0] * 3
        assert held_by_redis(url, name)[0] == 0


TURNS = st.tuples(st.sampled_from([0, 0, 0, 1, 2, 3, 4, 4]), st.sampled_from([1, 1, 2, 3, 5, 13]))
SCHEDULES = st.lists(TURNS, min_size=25, max_size=50)


@settings(max_examples=15)
@given(SCHEDULES, st.integers(0, 9))
def test_each_consumer_gets_the_whole_sum(redis_url, in_turns, schedule, seed):
    play(redis_url, schedule, seed)


@pytest.mark.slow
@settings(max_examples=60)
@given(SCHEDULES, st.integers(10, 99))
def test_each_consumer_gets_the_whole_sum_in_many_more_orders(redis_url, in_turns, schedule, seed):
    play(redis_url, schedule, seed)
