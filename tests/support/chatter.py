"""An algorithm that says what it is told to, in every place that reaches a terminal."""

import logging
import time
from pathlib import Path

from pydantic import BaseModel

import plait


class ChatterParams(BaseModel):
    text: str = "hello"
    fail: bool = False
    until: str | None = None
    """A file. The job takes step after step until it exists."""


@plait.algorithm("chatter", params=ChatterParams)
def chatter(task, params):
    print(params.text)
    logging.getLogger(__name__).warning(params.text)
    state = task.state(count=0)
    first = state.count
    for _ in task.steps(100_000):
        state.count += 1
        task.report(count=state.count)
        if task.group.broadcast(params.until is None or Path(params.until).exists()):
            break
        time.sleep(0.01)
    if params.fail:
        raise ValueError(params.text)
    return {"text": params.text, "first": first}
