"""What an algorithm sees, and how one is found and run."""

from plait.task.host import Host
from plait.task.registry import Algorithm, algorithm, load_algorithms
from plait.task.run import member_of, run_task
from plait.task.state import State
from plait.task.task import HandOver, Task

__all__ = [
    "Algorithm",
    "HandOver",
    "Host",
    "State",
    "Task",
    "algorithm",
    "load_algorithms",
    "member_of",
    "run_task",
]
