from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from pydantic import TypeAdapter

from plait.api.work import Outcome, Progress, Start
from plait_coordinator.lifecycle import events
from plait_coordinator.lifecycle.rules import ATTEMPTS_WITHOUT_CHECKPOINT, advance
from plait_coordinator.lifecycle.state import JobState, TaskState

LEASE = 10.0
STATE = TypeAdapter(JobState)


class Run:
    """A job, with a model of the disk and of Redis that follows the commands."""

    def __init__(self, size=3, max_failures=1, stall_seconds=100.0):
        tasks = tuple(TaskState(f"site{rank}", f"{rank}.csv") for rank in range(size))
        self.job = JobState(tasks, max_failures, stall_seconds)
        self.size, self.now = size, 1000.0
        self.disk, self.cleared, self.notes = set(), [], []

    def tell(self, event):
        if isinstance(event, events.CheckpointStored) and self.job.is_live(
            event.attempt, event.rank
        ):
            self.disk.add((event.attempt, event.step, event.rank))
        self.job, commands = advance(self.job, event, self.now, LEASE)
        for command in commands:
            match command:
                case events.KeepCheckpoints(keep):
                    self.disk = {file for file in self.disk if file[:2] in keep}
                case events.DeleteRedisKeys(attempt):
                    self.cleared.append(attempt)
                case events.RecordEvent():
                    self.notes.append(command)
        return commands

    def place(self):
        self.tell(events.Placed(tuple((f"w{rank}", f"site{rank}") for rank in range(self.size))))
        return self

    def end(self, rank, ending, **details):
        self.tell(events.Ended(self.job.attempt, rank, Outcome(ending=ending, **details)))

    def store(self, step, ranks=None):
        for rank in range(self.size) if ranks is None else ranks:
            self.tell(events.CheckpointStored(self.job.attempt, rank, step))

    def start(self, rank, fingerprint="same", **environment):
        start = Start(fingerprint=fingerprint, environment=environment)
        self.tell(events.Started(self.job.attempt, rank, start))

    def hear(self, rank, **progress):
        self.tell(events.Progressed(self.job.attempt, rank, Progress(**progress)))

    def lose(self, rank):
        self.tell(events.WorkerGone(f"w{rank}", left=False))


ranks = st.integers(0, 2)
ages = st.sampled_from([0, 0, 0, 0, 1, 2, -1])
outcomes = st.sampled_from(
    [Outcome(ending="succeeded")] * 4
    + [Outcome(ending=ending) for ending in ("crashed", "interrupted", "handed_over", "stopped")]
    + [Outcome(ending="interrupted", peer=1), Outcome(ending="failed", kind="Bug", message="bug")]
)


class AnyOrder(RuleBasedStateMachine):
    """Events come in any order, late, twice, or from attempts that never were."""

    @initialize(size=st.integers(1, 3), max_failures=st.integers(0, 2))
    def submit(self, size, max_failures):
        self.run = Run(size, max_failures)
        self.crashes, self.succeeded = 0, set()

    def tell(self, event):
        run, before = self.run, self.run.job
        is_stale = isinstance(event, events.TaskEvent) and not (
            before.state == "running"
            and event.attempt == len(before.attempts)
            and event.rank < run.size
            and before.tasks[event.rank].phase in ("starting", "running")
        )
        commands = run.tell(event)
        if before.ended or is_stale:
            assert (run.job, commands) == (before, [])
        elif isinstance(event, events.Ended):
            self.crashes += event.outcome.ending == "crashed"
            if event.outcome.ending == "succeeded":
                self.succeeded.add((event.attempt, event.rank))
        if before.checkpoint and run.job.state != "succeeded":
            assert run.job.checkpoint.step >= before.checkpoint.step
        once = run.job
        run.tell(event)
        assert run.job == once, "an event that came twice counted twice"

    @rule()
    def place(self):
        self.tell(events.Placed(tuple((f"w{rank}", "s") for rank in range(self.run.size))))

    @rule(age=ages, some=st.sets(ranks, min_size=1), step=st.integers(1, 6))
    def store(self, age, some, step):
        for rank in sorted(some):
            self.tell(events.CheckpointStored(self.run.job.attempt - age, rank, step))

    @rule(age=ages, rank=ranks, activity=st.integers(0, 9), awaited=st.sets(ranks))
    def progress(self, age, rank, activity, awaited):
        progress = Progress(step=activity, activity=activity, waiting_for=tuple(awaited))
        self.tell(events.Progressed(self.run.job.attempt - age, rank, progress))

    @rule(age=ages, rank=ranks, outcome=outcomes)
    def end(self, age, rank, outcome):
        self.tell(events.Ended(self.run.job.attempt - age, rank, outcome))

    @rule(rank=ranks, left=st.booleans())
    def lose_a_worker(self, rank, left):
        self.tell(events.WorkerGone(f"w{rank}", left))

    @rule(seconds=st.sampled_from([0.1, LEASE, 200]), was_away=st.booleans())
    def let_time_pass(self, seconds, was_away):
        self.run.now += seconds
        if was_away:
            self.run.job = STATE.validate_json(STATE.dump_json(self.run.job))
            self.tell(events.CoordinatorBack())
        self.tell(events.Ticked())

    @precondition(lambda self: self.run.job.attempt > 2)
    @rule()
    def cancel(self):
        self.tell(events.Cancelled())
        assert self.run.job.ended

    @invariant()
    def the_checkpoint_is_whole_and_old_ones_are_gone(self):
        job, disk = self.run.job, self.run.disk
        kept = (
            {(*job.checkpoint, rank) for rank in range(self.run.size)} if job.checkpoint else set()
        )
        assert kept <= disk
        assert len(disk - kept) <= (3 * self.run.size if job.state == "running" else 0)

    @invariant()
    def each_ended_attempt_is_cleared_once(self):
        job = self.run.job
        assert self.run.cleared == list(range(1, job.attempt + (job.state != "running")))

    @invariant()
    def tasks_are_live_only_while_the_job_runs(self):
        assert any(task.live for task in self.run.job.tasks) == (self.run.job.state == "running")

    @invariant()
    def success_needs_every_rank_of_the_last_attempt(self):
        job = self.run.job
        everyone = {(job.attempt, rank) for rank in range(self.run.size)}
        assert (job.state == "succeeded") == (everyone <= self.succeeded)

    @invariant()
    def only_crashes_use_up_failures(self):
        job = self.run.job
        if job.attempt < ATTEMPTS_WITHOUT_CHECKPOINT:
            assert job.failures == self.crashes
        assert job.failures <= job.max_failures or job.state == "failed"
        assert (job.error is not None) == (job.state == "failed")

    def teardown(self):
        """From any state, a job that is left in peace succeeds."""
        if not hasattr(self, "run") or self.run.job.ended:
            return
        for _ in range(2):
            self.run.place()
            for rank in range(self.run.size):
                self.run.end(rank, "succeeded")
        assert self.run.job.state == "succeeded"


TestAnyOrder = AnyOrder.TestCase
TestAnyOrder.settings = settings(max_examples=120, stateful_step_count=40)


def test_a_checkpoint_counts_only_when_one_attempt_has_stored_it_on_every_rank():
    run = Run().place()
    run.store(4)
    run.store(5, ranks=[0, 1])
    run.lose(2)
    run.place().store(5, ranks=[2])
    assert run.job.checkpoint == (1, 4)
    run.store(5, ranks=[0, 1])
    assert run.disk == {(2, 5, 0), (2, 5, 1), (2, 5, 2)}


def test_the_first_cause_wins_though_its_echoes_come_first():
    run = Run().place()
    run.end(0, "interrupted", peer=2, message="rank 2 raised")
    run.end(1, "interrupted", peer=2, message="rank 2 raised")
    run.end(2, "failed", kind="KeyError", message="KeyError: 'age'")
    assert run.job.state == "failed"
    assert str(run.job.error) == "KeyError: 'age' (rank 2 at site 'site2')"


def test_a_peer_that_never_says_why_it_went_is_not_awaited_for_ever():
    run = Run().place()
    run.end(0, "interrupted", peer=2, message="rank 2 died")
    run.now += LEASE
    run.tell(events.Ticked())
    assert run.job.state == "running"
    run.now += LEASE
    run.tell(events.Ticked())
    assert (run.job.state, run.job.failures) == ("recovering", 0)


def test_lost_workers_never_use_up_failures_while_the_job_moves_on():
    run = Run(max_failures=0)
    for step in range(1, 50):
        run.place().store(step)
        run.lose(1)
    assert (run.job.state, run.job.failures) == ("recovering", 0)


def test_a_long_run_of_attempts_without_a_checkpoint_does():
    run = Run(max_failures=2)
    while not run.job.ended:
        run.place().lose(1)
    assert run.job.attempt == ATTEMPTS_WITHOUT_CHECKPOINT + 2
    assert (run.job.error.kind, run.job.error.site) == ("NoProgress", "site1")


def test_handovers_are_never_held_against_a_job():
    run = Run(max_failures=0)
    for _ in range(3 * ATTEMPTS_WITHOUT_CHECKPOINT):
        run.place().end(0, "handed_over")
    assert (run.job.state, run.job.not_before) == ("recovering", run.now)


def test_repeated_interruptions_are_followed_by_longer_pauses():
    run, pauses = Run(), []
    for _ in range(9):
        run.place().end(0, "interrupted")
        pauses.append(run.job.not_before - run.now)
    assert pauses == [0, 0, 0.25, 0.5, 1, 2, 4, 5, 5]


def test_a_stall_names_the_end_of_the_chain_of_waiting_ranks():
    run = Run().place()
    run.now += 101
    run.hear(0, waiting_for=(1,))
    run.hear(1, waiting_for=(2,))
    run.tell(events.Ticked())
    assert run.job.state == "running", "a silent worker is for its lease to judge"
    run.hear(2)
    run.tell(events.Ticked())
    assert (run.job.error.kind, run.job.error.rank) == ("Stalled", 2)


def test_a_rank_that_has_not_started_is_awaited_by_those_that_have():
    run = Run().place()
    assert run.job.awaited() == []
    run.start(0)
    run.start(2)
    assert run.job.awaited() == [1]


def test_the_time_that_the_coordinator_was_away_is_no_stall():
    run = Run().place()
    run.now += 500
    run.tell(events.CoordinatorBack())
    for rank in range(3):
        run.hear(rank)
    run.tell(events.Ticked())
    assert run.job.state == "running"


def test_a_changed_environment_is_a_warning_and_changed_data_a_failure():
    run = Run().place()
    run.start(1, numpy="2.0")
    run.lose(1)
    run.place().start(1, numpy="2.1")
    assert "numpy was 2.0 and is 2.1" in run.job.warnings[0]
    run.lose(1)
    run.place().start(1, fingerprint="other", numpy="2.1")
    assert "'1.csv' at site 'site1' has changed" in run.job.error.message


def test_another_version_of_an_algorithm_may_start_afresh_but_not_from_a_checkpoint():
    run = Run().place()
    run.start(1, algorithm="1")
    run.lose(1)
    run.place().start(1, algorithm="2")
    run.store(3)
    run.lose(1)
    run.place().start(1, algorithm="3")
    assert (run.job.attempt, run.job.error.kind) == (3, "AlgorithmChanged")
    assert run.job.tasks[1].environment == {"algorithm": "2"}
