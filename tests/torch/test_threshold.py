import copy
import io

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from plait.errors import InputError, UsageError
from plait.torch import ThresholdState, threshold_hook
from tests.support.torch_ranks import loss_at, network, run_ranks, train, weights_of

pytestmark = pytest.mark.torch


def hooked(module, state=None, **options):
    model = DistributedDataParallel(module, **options)
    model.register_comm_hook(state := state or ThresholdState(), threshold_hook)
    return model, state


def residuals_of(state):
    """In the order of the first step, which with one bucket is the model's."""
    return [e["encoder"]["residual"].view(e["shape"]) for e in state.state_dict()["parameters"]]


def loses_no_gradient(rank):
    """With the weights held still, a plain copy tells what each step's gradients are."""
    plain, (model, state) = network().double(), hooked(network().double())
    applied = [torch.zeros_like(p) for p in plain.parameters()]
    for step in range(12):
        model.zero_grad()
        loss_at(model, step, rank).backward()
        applied = [total + p.grad for total, p in zip(applied, model.parameters(), strict=True)]
        for other in range(3):
            (loss_at(plain, step, other) / 3).backward()
    residuals = residuals_of(state)
    for total, residual, p in zip(applied, residuals, plain.parameters(), strict=True):
        assert residual.abs().max() > (1e-3 if p.numel() >= 8192 else 1e-7)
        dist.all_reduce(residual, dist.ReduceOp.AVG)
        torch.testing.assert_close(total + residual, p.grad, rtol=0, atol=1e-12)


@pytest.mark.smoke
def test_what_was_applied_and_the_residuals_add_up_to_the_gradients(redis_url):
    run_ranks(redis_url, 3, loses_no_gradient)


def resume_in_every_way(rank):
    def optimizer_of(model):
        return torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)

    def stored(*objects):
        torch.save([each.state_dict() for each in objects], file := io.BytesIO())
        return file.getvalue()

    def load(saved, *objects):
        for each, state in zip(objects, torch.load(io.BytesIO(saved)), strict=True):
            each.load_state_dict(state)

    def twin_layers():
        layers = list(network())
        return torch.nn.Sequential(*layers[:4], *copy.deepcopy(layers[2:]))

    def spy(state, bucket):
        buckets.append(bucket.index())
        return threshold_hook(state, bucket)

    buckets, ends = [], {}
    model, state = DistributedDataParallel(twin_layers()), ThresholdState()
    model.register_comm_hook(state, spy)
    objects = (model, optimizer := optimizer_of(model), state)
    at_start = stored(*objects)
    train(model, range(4), optimizer)
    assert buckets[:3] == [0, 0, 1]  # one bucket, and then rebuilt as two
    saved = stored(*objects)
    ends["undisturbed"] = train(model, range(4, 8), optimizer)

    load(saved, *objects)
    ends["rolled back"] = train(model, range(4, 8), optimizer)
    load(at_start, *objects)
    ends["rolled back to the start"] = train(model, range(8), optimizer)

    model, state = hooked(twin_layers())
    load(saved, model, optimizer := optimizer_of(model), state)
    load(stored(state), state)  # a checkpoint before the first step loses nothing
    ends["resumed"] = train(model, range(4, 8), optimizer)

    model, _ = hooked(twin_layers(), bucket_cap_mb=0.001, gradient_as_bucket_view=True)
    ends["other buckets"] = train(model, range(8))

    for other, options in [
        (network(width=599), {}),
        (twin_layers(), {"find_unused_parameters": 1}),
    ]:
        model, state = hooked(other, **options)
        state.load_state_dict(torch.load(io.BytesIO(saved))[2])
        with pytest.raises(Exception, match="of another model, or of other DDP options"):
            train(model, [4])
    return ends


def test_neither_a_resume_nor_the_buckets_change_a_bit(redis_url):
    ranks = run_ranks(redis_url, 2, resume_in_every_way)

    expected = ranks[0]["undisturbed"]
    assert [way for ends in ranks for way, end in ends.items() if (end != expected).any()] == []


def learn(rank):
    model, state = hooked(network())
    plain = DistributedDataParallel(network())
    for each in (model, plain):
        train(each, range(60))
    with torch.no_grad():
        losses = [
            np.mean([loss_at(module, step, 0).item() for step in range(1000, 1030)])
            for module in (network(), model.module, plain.module)
        ]
    return losses, state.bytes_sent / 60


def test_it_learns_as_plain_ddp_does_on_a_fraction_of_the_bytes(redis_url):
    ((before, compressed, plain), bytes_a_step), _ = run_ranks(redis_url, 2, learn)

    assert plain < before / 3
    assert compressed < before / 3
    assert bytes_a_step < 4 * len(weights_of(network())) / 25


class Optional(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(9, 100, sparse=True)
        self.layer = torch.nn.Linear(100, 100, bias=False)

    def forward(self, rank, use_layer):
        x = self.table(torch.tensor([rank]))
        return (self.layer(x) if use_layer else x).sum()


def meets_odd_gradients(rank):
    model, state = hooked(Optional(), find_unused_parameters=True)
    model(rank, use_layer=True).backward()
    before = residuals_of(state)
    model.zero_grad()
    model(rank, use_layer=False).backward()
    torch.testing.assert_close(residuals_of(state), before, rtol=0, atol=0)
    assert model.module.table.weight.grad.to_dense().sum(1).tolist() == [50, 50] + [0] * 7

    model, state = hooked(network().bfloat16())
    (loss_at(model, 0, rank) * (float("inf") if rank else 1)).backward()
    assert all(p.grad.isnan().all() for p in model.parameters())
    assert np.isfinite(train(model, range(1, 3))).all()

    with pytest.raises(UsageError, match='needs the backend "plait"'):
        threshold_hook(ThresholdState(dist.new_group(backend="gloo")), None)


def test_unused_sparse_and_infinite_gradients_fare_as_in_plain_ddp(redis_url):
    run_ranks(redis_url, 2, meets_odd_gradients)


def test_bad_options_are_refused_at_once():
    with pytest.raises(InputError, match="fraction must be above 0 and at most 1, not 3"):
        ThresholdState(fraction=3)
