import threading
from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import pytest
import redis
from scipy import sparse

from plait.errors import InputError
from plait.federation import FederatedMatrix
from plait.federation.matrix import slicing
from plait.spec.maps import FederationMap
from plait.transport.server import LocalRedis
from tests.support.proxy import CuttingProxy
from tests.support.ranks import outcomes_of, run_ranks

NINE = np.arange(1, 10).reshape(3, 3)
BY_ROWS = [[[1, 2, 3]], [[4, 5, 6], [7, 8, 9]]]
BY_COLUMNS = [[[1], [4], [7]], [[2, 3], [5, 6], [8, 9]]]


class Meter(CuttingProxy):
    """Counts the bytes that Redis sends to one rank."""

    def __init__(self, url):
        super().__init__(url)
        self.replies = []

    @property
    def received(self):
        return sum(self.replies)

    def _forward(self, source, sink, doomed, is_request):
        def sendall(data):
            self.replies.append(0 if is_request else len(data))
            sink.sendall(data)

        counted = SimpleNamespace(sendall=sendall, shutdown=sink.shutdown)
        super()._forward(source, counted, doomed, is_request)


def nine(group, axis=0):
    return FederatedMatrix.from_local(group, np.split(NINE, [1], axis)[group.rank], axis)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array, sparse.csc_matrix])
@pytest.mark.parametrize(
    ("axis", "transposed", "expected"),
    [(0, False, BY_ROWS), (0, True, BY_COLUMNS), (1, False, BY_COLUMNS), (1, True, BY_ROWS)],
)
def test_each_rank_gets_the_slice_that_meets_its_piece(redis_url, form, axis, transposed, expected):
    def body(group):
        operand = form(NINE) if group.rank == 1 else None
        mine = nine(group, axis).broadcast_sliced(operand, transposed, root=1)
        return (mine if form is np.asarray else mine.toarray()).tolist()

    assert run_ranks(redis_url, 2, body) == expected


def test_an_operand_of_the_wrong_shape_is_refused_at_every_rank(redis_url):
    def body(group):
        return nine(group).broadcast_sliced(np.ones((4, 3)) if group.rank == 0 else None)

    for outcome in outcomes_of(redis_url, 2, body):
        assert isinstance(outcome, InputError)
        assert "shape (4, 3)" in str(outcome)
        assert "needs 3 rows" in str(outcome)


def test_large_slices_are_cut_at_the_same_time(monkeypatch):
    together, cut = threading.Barrier(2, timeout=10), slicing.cut

    def cut_in_step(*arguments):
        together.wait()
        return cut(*arguments)

    monkeypatch.setattr(slicing, "cut", cut_in_step)
    monkeypatch.setattr(slicing.os, "cpu_count", lambda: 2)
    operand = np.arange(400_000.0).reshape(4, -1)
    layout = FederationMap.split(0, [30_000, 70_000], 1, ["a", "b"])
    assert (np.hstack(slicing.encode_slices(operand, layout, 0, True)) == operand).all()


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_redis_carries_each_rank_its_slice_and_no_more(form):
    lengths = [500, 1_000, 4_000, 0]
    rng = np.random.default_rng(0)
    operand = form(rng.random((sum(lengths), 100)) * (rng.random((sum(lengths), 100)) < 0.2))

    def body(group):
        x = FederatedMatrix.from_local(group, np.zeros((lengths[group.rank], 1)))
        mine = x.broadcast_sliced(operand if group.rank == 0 else None)
        arrays = [mine] if form is np.asarray else [mine.data, mine.indices, mine.indptr]
        return sum(array.nbytes for array in arrays)

    with LocalRedis() as server, redis.Redis.from_url(server.url) as client, ExitStack() as stack:
        meters = [stack.enter_context(Meter(server.url)) for _ in lengths]
        sizes = run_ranks([meter.url for meter in meters], len(lengths), body)
        written = client.info("stats")["total_net_input_bytes"]
    overhead = 30_000
    assert sum(sizes[1:]) < written < sum(sizes[1:]) + len(lengths) * overhead
    assert meters[0].received < overhead
    for meter, size in zip(meters[1:], sizes[1:], strict=True):
        assert size < meter.received < size + overhead
