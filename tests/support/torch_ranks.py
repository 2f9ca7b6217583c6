"""Runs a function on torch ranks, each a process forked from one that has imported torch."""

import multiprocessing
import os
import traceback
from datetime import timedelta

import torch
import torch.distributed as dist

import plait.torch  # noqa: F401
from tests.support.ranks import keys_of, new_name

_context = multiprocessing.get_context("forkserver")
# Optimisers and DDP import the compiler on first use, which takes as long as torch itself.
_context.set_forkserver_preload(["plait.torch", "torch._dynamo", "psutil", "pytest"])
PATIENCE = timedelta(seconds=60)


def _serve(pipe, body, init_method, rank, size, arguments):
    os.environ |= {"RANK": str(rank), "WORLD_SIZE": str(size), "GLOO_SOCKET_IFNAME": "lo"}
    torch.set_num_threads(1)
    try:
        if init_method is not None:
            dist.init_process_group("plait", init_method=init_method, timeout=PATIENCE)
        outcome = body(rank, *arguments)
        if dist.is_initialized():
            dist.destroy_process_group()
    except BaseException:
        outcome = AssertionError(f"rank {rank}: {traceback.format_exc()}")
    pipe.send(outcome)


def outcomes_of(init_method, size, body, *arguments):
    """What `body(rank, *arguments)` returned on each rank, or the exit code of one that died."""
    ranks = []
    try:
        for rank in range(size):
            ours, theirs = _context.Pipe(duplex=False)
            given = (theirs, body, init_method, rank, size, arguments)
            process = _context.Process(target=_serve, args=given)
            process.start()
            theirs.close()
            ranks.append((process, ours))
        outcomes = [_outcome(*rank) for rank in ranks]
    finally:
        for process, pipe in ranks:
            process.kill()
            process.join()
            pipe.close()
    if errors := [str(outcome) for outcome in outcomes if isinstance(outcome, AssertionError)]:
        raise AssertionError("\n".join(errors))
    return outcomes


def _outcome(process, pipe):
    try:
        return pipe.recv()
    except EOFError:
        process.join()
        return process.exitcode


def run_ranks(url, size, body, *arguments):
    """As `outcomes_of`, in a new run in which no rank may die and no key be left behind."""
    name = new_name()
    outcomes = outcomes_of(f"{url}/{name}", size, _finish, body, arguments)
    assert all(isinstance(outcome, list) for outcome in outcomes), outcomes
    assert keys_of(url, name) == []
    return [outcome for [outcome] in outcomes]


def _finish(rank, body, arguments):
    return [body(rank, *arguments)]


def network(seed=0, width=600):
    """At this width DDP makes one bucket for the first step, and two from then on."""
    torch.manual_seed(seed)
    layers = [torch.nn.Linear(20, width), torch.nn.Tanh(), torch.nn.Linear(width, width)]
    return torch.nn.Sequential(*layers, torch.nn.Tanh(), torch.nn.Linear(width, 3))


def loss_at(model, step, rank):
    """The loss on a batch that belongs to this step and rank."""
    x = torch.randn(16, 20, generator=torch.Generator().manual_seed(100 * step + rank))
    return torch.nn.functional.cross_entropy(
        model(x.to(next(model.parameters()))), x[:, :3].argmax(1)
    )


def train(model, steps, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    for step in steps:
        optimizer.zero_grad()
        loss_at(model, step, dist.get_rank()).backward()
        optimizer.step()
    return weights_of(model)


def weights_of(model):
    return torch.cat([p.detach().reshape(-1).double() for p in model.parameters()]).numpy()
