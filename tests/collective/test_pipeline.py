"""The trimming window, against a simulation of what each rank can know."""

import pytest

from plait.collective.routes import pipeline


def smallest_safe_window(rounds, depth, lag):
    """Ranks run the same steps, so an entry tells its reader all that its writer had read."""
    stages = [pipeline.Stage(lambda _: None) for _ in range(depth)]
    read_here, read_by_all, told, window = set(), set(), {}, 1
    for stage, turn in pipeline.steps(rounds, stages, lag):
        at = stages.index(stage)
        if at:
            read_by_all |= told[at - 1, turn]
            read_here.add((at - 1, turn))
        if at < depth - 1:
            told[at, turn] = set(read_here)
            unread = [earlier for earlier in range(turn + 1) if (at, earlier) not in read_by_all]
            window = max(window, turn + 1 - unread[0])
    return window


@pytest.mark.parametrize("depth", [2, 3])
@pytest.mark.parametrize("lag", [0, 1, 2, 3, 9, 16])
def test_the_window_is_the_smallest_that_trims_nothing_unread(depth, lag):
    assert pipeline.window(depth, lag) == smallest_safe_window(60, depth, lag)
