"""`Allreduce` in place. A call's time is the slowest rank's, from a barrier."""

import json
import sys
from time import perf_counter

import numpy as np
from mpi4py import MPI

world, times = MPI.COMM_WORLD, {}
for nbytes, calls in json.loads(sys.argv[2]).items():
    x, own = np.empty(int(nbytes) // 4, np.float32), []
    for _ in range(calls + 1):
        x.fill(world.rank + 1)
        world.Barrier()
        began = perf_counter()
        world.Allreduce(MPI.IN_PLACE, x)
        own.append(perf_counter() - began)
    assert (x == world.size * (world.size + 1) / 2).all()
    times[nbytes] = np.max(world.allgather(own[1:]), axis=0).tolist()
if world.rank == 0:
    print(json.dumps(times))
