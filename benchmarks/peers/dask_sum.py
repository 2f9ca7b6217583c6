"""Each worker holds an array. One adds them up, and the call ends when every worker has the sum."""

import json
import sys
from functools import reduce
from time import perf_counter

import numpy as np
from distributed import Client, LocalCluster, wait


def _seconds(client: Client, length: int) -> float:
    def on_each(function, arguments):
        return [
            client.submit(function, *own, workers=[worker], pure=False)
            for worker, own in zip(workers, arguments, strict=True)
        ]

    workers = list(client.nthreads())
    size = len(workers)
    terms = on_each(np.full, [(length, rank + 1, np.float32) for rank in range(size)])
    wait(terms)
    began = perf_counter()
    total = client.submit(reduce, np.add, terms, pure=False)
    lasts = client.gather(on_each(np.take, [(total, -1)] * size))
    took = perf_counter() - began
    assert lasts == [size * (size + 1) / 2] * size
    return took


if __name__ == "__main__":
    settings = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=int(sys.argv[1]), **settings) as cluster, Client(cluster) as client:
        times = {
            nbytes: [_seconds(client, int(nbytes) // 4) for _ in range(calls + 1)][1:]
            for nbytes, calls in json.loads(sys.argv[2]).items()
        }
    print(json.dumps(times))
