"""Algorithms for testing a cluster, written as a user would write them.

A failure has an address: a `Gate` names a rank and a moment. The task that comes to it writes its
pid beside the gate's file and stands still until the file is removed, so a test can strike then.
"""

import contextlib
import ctypes
import hashlib
import io
import logging
import os
import signal
import sys
import time
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import BaseModel

import plait
from plait.errors import TransportError

log = logging.getLogger(__name__)


class Gate(BaseModel):
    """`saving` and `restoring` are inside a checkpoint. `result` is after the last collective."""

    file: Path
    rank: int
    moment: Literal["setup", "step", "reducing", "reduced", "saving", "restoring", "result"]
    step: int = 0


class DescentParams(BaseModel):
    steps: int = 12
    width: int = 8
    pause: float = 0.0
    column: str | None = None
    gates: list[Gate] = []


def _stand(gates, rank, moment, step=0):
    for gate in gates:
        is_here = (gate.rank, gate.moment) == (rank, moment) and step >= gate.step
        if is_here and gate.file.exists() and not gate.file.with_suffix(".pid").exists():
            draft = gate.file.with_suffix(".draft")
            draft.write_text(str(os.getpid()))
            draft.replace(gate.file.with_suffix(".pid"))
            while gate.file.exists():
                time.sleep(0.01)


class _Trail:
    """State that differs by rank, and that a lost or repeated step would change for good."""

    def __init__(self, stand):
        self.steps, self.digest, self._stand = 0, "", stand

    def add(self, array):
        self.steps += 1
        self.digest = hashlib.sha256(self.digest.encode() + array.tobytes()).hexdigest()

    def state_dict(self):
        self._stand("saving", self.steps)
        return {"steps": self.steps, "digest": self.digest}

    def load_state_dict(self, saved):
        self._stand("restoring", saved["steps"])
        self.steps, self.digest = saved["steps"], saved["digest"]


@plait.algorithm("descent", params=DescentParams)
def descent(task, params):
    """Noisy steps whose result depends on every bit of every one."""

    def stand(moment, step=0):
        _stand(params.gates, task.rank, moment, step)

    target = task.data.matrix([params.column]).local.sum() if params.column else 1.0
    stand("setup")
    state = task.state(w=np.zeros(params.width), trail=_Trail(stand))
    for step in task.steps(params.steps):
        if step == 0:
            with task.artifact(f"first-{task.rank}.txt") as file:
                file.write(b"written in the first step")
        stand("step", step)
        own = state.w - target + task.rng.standard_normal(params.width)
        stand("reducing", step)
        total = task.group.all_reduce(own)
        stand("reduced", step)
        state.w -= 0.1 * total / task.size
        state.trail.add(own)
        task.report(norm=np.abs(state.w).max())
        time.sleep(params.pause)
    trails = task.group.all_gather(state.trail.digest)
    if task.rank == 0:
        with task.artifact("w.npy") as file:
            np.save(file, state.w)
    stand("result")
    return {"w": state.w[:8], "trails": trails}


class MisbehaveParams(BaseModel):
    how: Literal["raise", "crash", "exit", "lose_redis", "hold_gil", "sleep", "talk", "shout"]
    rank: int = 1
    seconds: float = 0.0
    text: str = ""


@plait.algorithm("misbehave", params=MisbehaveParams)
def misbehave(task, params):
    """One rank goes wrong while the others wait for it."""
    task.group.barrier()
    if task.rank == params.rank:
        match params.how:
            case "raise":
                try:
                    float(params.text)
                except ValueError:
                    log.exception("a cell would not parse")
                print(params.text)
                float(params.text)
            case "crash":
                os.kill(os.getpid(), signal.SIGKILL)
            case "exit":
                sys.exit(0)
            case "lose_redis":
                raise TransportError("Redis has gone")
            case "hold_gil":
                ctypes.PyDLL(None).sleep(int(params.seconds))
            case "sleep":
                time.sleep(params.seconds)
            case "shout":
                for _ in range(100):
                    log.info("%s", params.text)
            case "talk":
                for number in range(1200):
                    log.info("line %d", number)
                print("odd \0 \udc80 text")
                task.report(loss=float("nan"), rate=0.5)
    return {"total": task.group.all_reduce(np.ones(1))}


class LaggardParams(BaseModel):
    puts: int
    gates: list[Gate]


@plait.algorithm("laggard", params=LaggardParams)
def laggard(task, params):
    """Rank 0 puts on a tail, and nobody drains it before the gates."""
    tail = plait.Tail(task.group, "ones", shape=(4,))
    for _ in range(params.puts if task.rank == 0 else 0):
        tail.put(np.ones(4, np.float32))
    _stand(params.gates, task.rank, "step")
    task.group.barrier()
    tail.drain_into(total := np.zeros(4, np.float32))
    return {"total": total}


class FilesParams(BaseModel):
    operand: dict[str, str] | None = None
    job: str | None = None
    artifact: str | None = None
    megabytes: int = 0
    gates: list[Gate] = []


@plait.algorithm("files", params=FilesParams)
def files(task, params):
    """Reads an input, and writes artifacts and a record."""
    _stand(params.gates, task.rank, "setup")
    digest = None
    if name := params.artifact or (params.operand or {}).get("file"):
        with task.input(name, params.job) as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
    with task.artifact("big.bin") as file:
        for _ in range(params.megabytes):
            file.write(task.rng.bytes(1 << 20))
    with task.artifact("note.txt") as file, io.TextIOWrapper(file) as text:
        text.write("a note")
    with contextlib.suppress(KeyError), task.artifact("torn.txt") as file:
        file.write(b"half")
        raise KeyError
    partitions = [{"id": rank, "rows": [rank, rank + 1], "rank": rank} for rank in range(task.size)]
    task.group.channels.record(
        "matrix", "weights", {"shape": [task.size, 1], "partitions": partitions}
    )
    _stand(params.gates, task.rank, "result")
    return {"digest": digest}
