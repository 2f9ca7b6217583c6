"""A round of FedAvg over gRPC in which no client trains: the array goes out, comes back and is
averaged. That moves as much to and from each worker as an all-reduce does.
"""

import json
import multiprocessing
import socket
import sys
from time import perf_counter

import numpy as np
from flwr.client import NumPyClient, start_client
from flwr.common import ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import ServerConfig, start_server
from flwr.server.strategy import FedAvg


class _Idle(NumPyClient):
    def __init__(self, rank: int) -> None:
        self._rank, self._own = rank, np.empty(0, np.float32)

    def fit(self, parameters, config):
        if self._own.shape != parameters[0].shape:
            self._own = np.full_like(parameters[0], self._rank + 1)
        return [self._own], 1, {}


class _Timed(FedAvg):
    """Round n moves `sizes[n - 1]` bytes."""

    def __init__(self, workers: int, sizes: list[str]) -> None:
        super().__init__(
            fraction_evaluate=0,
            min_fit_clients=workers,
            min_available_clients=workers,
            min_evaluate_clients=0,
            initial_parameters=ndarrays_to_parameters([np.zeros(1, np.float32)]),
        )
        self.times: dict[str, list[float]] = {}
        self._workers, self._sizes, self._began = workers, sizes, 0.0

    def configure_fit(self, server_round, parameters, client_manager):
        model = np.zeros(int(self._sizes[server_round - 1]) // 4, np.float32)
        calls = super().configure_fit(server_round, ndarrays_to_parameters([model]), client_manager)
        self._began = perf_counter()
        return calls

    def aggregate_fit(self, server_round, results, failures):
        mean, metrics = super().aggregate_fit(server_round, results, failures)
        self.times.setdefault(self._sizes[server_round - 1], []).append(
            perf_counter() - self._began
        )
        assert np.allclose(parameters_to_ndarrays(mean)[0], (self._workers + 1) / 2)
        return mean, metrics


def _serve(address: str, rank: int) -> None:
    start_client(server_address=address, client=_Idle(rank).to_client(), max_retries=30)


if __name__ == "__main__":
    workers, calls = int(sys.argv[1]), json.loads(sys.argv[2])
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    for rank in range(workers):
        spawn = multiprocessing.get_context("spawn")
        spawn.Process(target=_serve, args=(address, rank), daemon=True).start()
    sizes = [nbytes for nbytes, count in calls.items() for _ in range(count + 1)]
    strategy = _Timed(workers, sizes)
    start_server(server_address=address, config=ServerConfig(len(sizes)), strategy=strategy)
    print(json.dumps({nbytes: times[1:] for nbytes, times in strategy.times.items()}))
