"""Rank 0 follows the protocol, but keeps all that it receives and its own keys."""

import numpy as np
import pytest

from plait.collective import Group
from plait.policy import OPEN
from plait.secure.session import SessionKeys
from tests.support.patients import cut, dealt, runner, trial

TABLE = trial(400)
OWN, OTHERS = TABLE[300:], TABLE[:300]
DIVISIONS = [[OWN, *dealt(OTHERS, 3)], [OWN, *cut(OTHERS.sort_values("age"), 30, 220)]]
NUMBERS = ["age", "dose"]
JOBS = [
    ("describe", {"by": "arm"}),
    ("glm", {"formula": "died ~ age + arm + stage + arm:dose", "family": "binomial"}),
    ("glm", {"formula": "dose ~ age + I(2 * age)"}),
    ("linalg", {"op": "cov", "columns": NUMBERS}),
    ("linear", {"label": "died", "features": [*NUMBERS, "arm"], "penalty": 0.1, "max_iter": 5}),
    ("kmeans", {"k": 2, "columns": NUMBERS, "max_iter": 3}),
    ("pca", {"columns": NUMBERS}),
    ("evaluate", {"model": "j1"}),
]
# What is public by design. The last two are the runtime's, and hold timings at most.
DECLARED = {
    "column names and the number of rows",
    "the numbers of rows used and left out",
    "whether enough rows are in use",
    "whether other sites share this one's levels",
    "the next of task.steps()",
    "the end of the algorithm",
}


class Curious:
    """`decoded` has each total, and `revealed` the name of every other message."""

    def __init__(self, monkeypatch):
        self.decoded, self.revealed, self._masked, self._keys = [], set(), {}, None
        for name in ("secure_sum", "secure_any", "all_reduce", "meet"):
            monkeypatch.setattr(Group, name, self._recording(name, getattr(Group, name)))
        # The tags of levels would otherwise differ from run to run.
        monkeypatch.setattr(Group, "shared_key", lambda *_: bytes(32))
        self._mask = mask = SessionKeys.mask

        def record(keys, words, *label):
            term = words.copy()
            mask(keys, words, *label)
            self._masked[keys._rank, repr(label)] = label, term, words.copy()
            self._keys = keys if keys._rank == 0 else self._keys

        monkeypatch.setattr(SessionKeys, "mask", record)

    def _recording(self, name, method):
        def call(group, *args, **kwargs):
            answer = method(group, *args, **kwargs)
            if group.rank == 0 and (
                name == "all_reduce" or (name == "meet" and args[0] != "a broadcast")
            ):
                self.revealed.add(args[0] if name == "meet" else "each site's own sum")
            elif group.rank == 0 and name == "meet":
                assert answer[1:] == [None] * 3
            elif group.rank == 0:
                self.decoded.append(np.copy(answer))
            return answer

        return call

    def residues(self):
        """How others' words differ from their terms, once rank 0 takes off the masks it knows."""
        for (rank, _), (label, term, words) in self._masked.items():
            if rank:
                keys = self._keys
                pair = SessionKeys(0, {rank: keys._pair_secrets[rank]}, b"", keys._transcript)
                self._mask(pair, words, *label)
                yield np.unpackbits((words - term).view(np.uint8))


@pytest.fixture(scope="module")
def inputs(redis_url):
    model = runner(redis_url)("glm", {"formula": "died ~ age", "family": "binomial"}, [TABLE], OPEN)
    return {f"j1/{name}": content for name, content in model.artifacts.items()}


@pytest.fixture
def watch(redis_url, inputs):
    def watch(algorithm, params, parts, **options):
        with pytest.MonkeyPatch.context() as monkeypatch:
            curious = Curious(monkeypatch)
            runner(redis_url)(algorithm, params, parts, inputs=inputs, **options)
        return curious

    return watch


@pytest.mark.parametrize(("algorithm", "params"), JOBS)
def test_how_the_others_divide_their_rows_changes_nothing_that_it_decodes(watch, algorithm, params):
    first, second = (watch(algorithm, params, parts) for parts in DIVISIONS)
    assert first.revealed | second.revealed <= DECLARED
    assert len(first.decoded) == len(second.decoded) > 2
    for one, other in zip(first.decoded, second.decoded, strict=True):
        if one.dtype.kind == "f":
            np.testing.assert_allclose(one, other, rtol=1e-9, atol=1e-7)
        elif one.dtype == np.int64 and one.shape[:1] == (2,) and one[0].max() > 2**55:
            # The two words of a double-double differ by the rounding of each site's own QR.
            np.testing.assert_allclose(one[0], other[0], atol=2**60 * 1e-13)
        else:
            np.testing.assert_array_equal(one, other)
    bits = np.concatenate(list(first.residues()))
    assert abs(bits.mean() - 0.5) < 3 / np.sqrt(len(bits))


def test_the_same_watch_sees_each_sites_sums_when_they_are_plain(watch):
    curious = watch("pca", {"columns": NUMBERS}, DIVISIONS[0], sums="plain")
    assert "each site's own sum" in curious.revealed
