"""`federate` beside the same methods written out in one process."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import plait
from plait import testing
from plait.errors import DataError, InputError, PolicyError, UsageError
from plait.policy import GUARDED, OPEN
from plait.torch import Strategy, averaging, federate, seeded
from plait.torch.local_state import LocalState

pytestmark = [pytest.mark.torch, pytest.mark.smoke]

RNG = np.random.default_rng(0)
PARTS = [RNG.normal(site, 1, (rows, 4)) for site, rows in enumerate((20, 50, 30))]
ROUNDS = 4


@pytest.fixture(autouse=True)
def _runs_that_cut_tensors(monkeypatch):
    monkeypatch.setattr(averaging, "_MIN_RUN", 256)


def network(dropout=0.0, dtype=torch.float32):
    with seeded(1):
        model = nn.Sequential(
            *(nn.Linear(3, 20), nn.Tanh(), nn.BatchNorm1d(20), nn.Dropout(dropout)),
            *(nn.Linear(20, 20), nn.Tanh(), nn.Linear(20, 1)),
        )
    model[0].bias.requires_grad_(False)
    model.register_buffer("mask", torch.tensor([0, -torch.inf]))
    return model.to(dtype)


def steps(model, rows, optimizer, penalty=lambda: 0):
    rows = torch.tensor(rows).to(model.mask)
    for batch in rows.split(10):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(batch[:, :3])[:, 0], batch[:, 3])
        (loss + penalty()).backward()
        optimizer.step()
    return loss.item()


def adam(model):
    return torch.optim.Adam(model.parameters(), 0.01, eps=1e-4)


def run(body, parts=PARTS, **options):
    @plait.algorithm("own", secure=True)
    def own(task, params):
        return body(task, task.data.matrix().local)

    result = testing.run(own, {}, parts, **options)
    return result, safetensors.torch.load(result.artifacts["model.safetensors"])


def with_adam(strategy="fedavg", dropout=0.0, dtype=torch.float32):
    def body(task, rows):
        optimizer = adam(model := network(dropout, dtype))
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)

        def train(model, round):
            loss = steps(model, task.rng.permutation(rows) if dropout else rows, optimizer)
            schedule.step()
            return loss

        return federate(task, model, train, rounds=ROUNDS, strategy=strategy)

    return body


def in_one_process(name, mu, dtype):
    """Each site has its own model and Adam. DiLoCo's outer step is torch's own SGD."""
    shared = network(dtype=dtype)
    shares = np.array([len(part) for part in PARTS]) / sum(map(len, PARTS))
    sites = [copy.deepcopy(shared) for _ in PARTS]
    optimizers, losses = list(map(adam, sites)), []
    outer = torch.optim.SGD(shared.parameters(), 0.7, 0.9, nesterov=True)
    for round in range(ROUNDS):
        losses.append(0)
        for site, rows, optimizer, share in zip(sites, PARTS, optimizers, shares, strict=True):
            site.load_state_dict(shared.state_dict())
            optimizer.param_groups[0]["lr"] = 0.01 * 0.9**round
            pairs = list(zip(site.parameters(), shared.parameters(), strict=True))

            def penalty(pairs=pairs):
                return mu / 2 * sum((own - start.detach()).square().sum() for own, start in pairs)

            losses[-1] += share * steps(site, rows, optimizer, penalty)
        states = [site.state_dict() for site in sites]
        mean = {
            key: sum(s * state[key].double() for s, state in zip(shares, states, strict=True))
            for key in states[0]
        }
        mean["2.num_batches_tracked"].round_()
        if name == "diloco":
            for key, parameter in shared.named_parameters():
                parameter.grad = (parameter.detach() - mean.pop(key)).to(dtype)
            outer.step()
        shared.load_state_dict(mean, strict=False)
    return {key: value for key, value in shared.state_dict().items() if key != "0.bias"}, losses


@pytest.mark.parametrize(("dtype", "error"), [(torch.float64, 1e-12), (torch.float32, 5e-5)])
@pytest.mark.parametrize("policy", [OPEN, GUARDED], ids=["plain", "secure"])
@pytest.mark.parametrize(("name", "mu"), [("fedavg", 0), ("fedprox", 2.0), ("diloco", 0)])
def test_it_equals_the_method_in_one_process(name, mu, policy, dtype, error):
    result, weights = run(with_adam(Strategy(name, mu=mu), dtype=dtype), policy=policy)

    expected, losses = in_one_process(name, mu, dtype)
    torch.testing.assert_close(weights, expected, rtol=0, atol=error)
    assert [entry["loss"] for entry in result["history"]] == pytest.approx(losses, rel=error)
    assert result.sums == ("plain" if policy == OPEN else "secure")


@pytest.mark.parametrize("fail_at", [1, 3, ROUNDS])
@pytest.mark.parametrize("strategy", ["fedavg", Strategy("diloco", compress=True)], ids=str)
def test_a_failure_changes_no_byte_with_dropout_and_adam(strategy, fail_at):
    body = with_adam(strategy, dropout=0.3)
    (calm, _), (broken, _) = (run(body, policy=GUARDED, fail_at=at) for at in (None, fail_at))
    assert (broken.document, broken.artifacts) == (calm.document, calm.artifacts)


@pytest.mark.parametrize(("sites", "policy"), [(1, OPEN), (3, GUARDED), (17, OPEN)])
def test_compression_stays_within_its_bound_and_has_no_bias(monkeypatch, sites, policy):
    monkeypatch.setattr(averaging, "_MIN_RUN", 1 << 18)
    updates = np.random.default_rng(1).standard_t(2, (sites, 200, 256)).astype(np.float32)
    updates[:, 0], updates[:, 1], updates[:, 2] = 0, 3, -1e-42

    def moving(compress):
        def body(task, rows):
            model = nn.ParameterDict({"w": torch.zeros(200, 256)})

            def train(model, round):
                model["w"].detach().add_(torch.from_numpy(updates[task.rank]))

            return federate(task, model, train, 1, strategy=Strategy(compress=compress))

        return run(body, [PARTS[0]] * sites, policy=policy)

    (result, weights), (whole, _) = moving(True), moving(False)
    error = weights["w"].numpy() - updates.mean(0)
    levels = 126 if sites <= 16 else 32766
    step = np.abs(updates).max(2).mean(0)[:, None] / (levels - sites) + 2e-38
    assert (np.abs(error) < 1.001 * sites * step).all()
    assert abs((error / step).mean()) < 0.01 * sites**0.5
    if sites == 3:
        assert result.metrics["bytes_sent"] < whole.metrics["bytes_sent"] / 3


def test_scores_are_pooled_over_the_rows_and_judged_by_the_policy():
    def scoring(rows_at_most):
        def body(task, rows):
            def evaluate(model):
                assert not model[3].training
                return len(rows[:rows_at_most]), {"mean": rows[:rows_at_most, 0].mean()}

            def train(model, round):
                assert model[3].training

            return federate(task, network(), train, 2, evaluate=evaluate)

        return run(body, policy=GUARDED)[0]

    expected = {"round": 2, "validation_mean": pytest.approx(np.vstack(PARTS)[:, 0].mean())}
    assert scoring(None)["history"][1] == expected
    with pytest.raises(PolicyError, match="min_rows"):
        scoring(3)


def test_a_mask_of_the_scored_rows_is_judged_by_its_people():
    def scoring(is_scored):
        @plait.algorithm("own", secure=True)
        def own(task, params):
            task.data.mask()
            scored = np.array(is_scored), {"one": 1}
            return federate(task, network(), print, 1, evaluate=lambda model: scored)

        people = {"person": [*range(10), *[10] * 20], "x": list(range(30))}
        return testing.run(own, {}, [people], policy=GUARDED.model_copy(update={"unit": "person"}))

    assert scoring([True] * 10 + [False] * 20)["history"] == [{"round": 1, "validation_one": 1}]
    with pytest.raises(PolicyError, match="fewer than 10 people"):
        scoring([False] * 2 + [True] * 28)


def test_sites_start_from_the_first_ones_weights_and_one_without_rows_does_not_train():
    def body(task, rows):
        model = nn.Linear(1, 1, bias=False, dtype=torch.bfloat16)
        nn.init.constant_(model.weight, 1 + task.rank)

        def train(model, round):
            model.weight.detach().add_(len(rows) / len(rows) * task.rank)

        return federate(task, model, train, 1)

    _, weights = run(body, [PARTS[0], PARTS[0][:0], PARTS[2]])
    assert weights["weight"].item() == pytest.approx(1 + 2 * 30 / 50)


def test_a_job_without_data_weighs_its_ranks_alike_and_keeps_what_it_is_given():
    @plait.algorithm("own")
    def own(task, params):
        model, count = nn.ParameterDict({"w": torch.zeros(1)}), nn.BatchNorm1d(1)

        def train(model, round):
            count.num_batches_tracked += task.rank
            model["w"].detach().add_(count.num_batches_tracked)

        return federate(task, model, train, 3, keep=[count]) | {"w": model["w"].item()}

    assert testing.run(own, tasks=2, fail_at=2)["w"] == (1 + 2 + 3) / 2


@pytest.mark.parametrize("what", ["loss", "weights", "buffer"])
def test_a_site_that_is_not_finite_fails_the_round_before_the_shared_model_changes(what):
    models = {}

    def body(task, rows):
        def train(model, round):
            is_bad = (task.rank, round) == (1, 1)
            model[6].bias.detach().add_(torch.nan if is_bad and what == "weights" else 1)
            model[2].running_var += torch.inf if is_bad and what == "buffer" else 0
            return torch.nan if is_bad and what == "loss" else 1

        return federate(task, models.setdefault(task.rank, network()), train)

    with pytest.raises(DataError, match="not finite at site 'site1' in round 2"):
        run(body)
    assert models[0][6].bias.item() == pytest.approx(network()[6].bias.item() + 2)


def unlike_frozen_weights(task, model):
    model[0].bias.add_(task.rank)
    return federate(task, model, print)


def late_optimiser(task, model):
    made = {}
    return federate(task, model, lambda m, _: steps(m, PARTS[0], made.setdefault(0, adam(m))))


def own_state(task, model):
    task.state(model=model)
    return federate(task, model, print)


@pytest.mark.parametrize(
    ("body", "kind", "message"),
    [
        (unlike_frozen_weights, InputError, "at site 'site1' has other layers, frozen weights"),
        (late_optimiser, UsageError, "make it before federate"),
        (own_state, UsageError, "`keep`"),
        (lambda t, m: federate(t, m, lambda m, _: m[0].bias.add_(1)), UsageError, "frozen"),
        (lambda t, m: federate(t, m, lambda m, _: m.requires_grad_()), UsageError, "frozen"),
        (lambda t, m: federate(t, m, lambda *_: "done"), UsageError, "single numbers"),
        (lambda t, m: federate(t, m, print, weight=0), DataError, "every `weight` is 0"),
        (lambda t, m: federate(t, m, print, weight=-1), InputError, "not negative"),
        (lambda t, m: federate(t, m, print, rounds=0), InputError, "at least 1"),
        (lambda t, m: federate(t, m, print, strategy="mean"), InputError, "unknown strategy"),
    ],
)
def test_a_mistake_is_named(body, kind, message):
    with pytest.raises(kind, match=message):
        run(lambda task, rows: body(task, network()))


def test_finding_the_optimisers_disturbs_no_other_thread():
    """CPython cannot grow a tuple that something else refers to, as a list of all objects does."""

    class Own(torch.optim.AdamW):
        pass

    def build_tuples():
        while not is_done.is_set():
            tuple(number for number in range(1000))

    model, is_done = network(), threading.Event()
    optimizer = Own(model.parameters())
    with ThreadPoolExecutor() as pool:
        building = pool.submit(build_tuples)
        try:
            found = [LocalState(model, ()).state() for _ in range(5)]
        finally:
            is_done.set()
    building.result()
    assert [state for [(_, _, state)] in found] == [optimizer.state_dict()] * 5
