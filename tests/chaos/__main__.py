"""Runs real jobs under seeded random faults. None may be lost, hang, or give other bytes."""

import argparse
import shutil
import signal
import sys
import tempfile
from pathlib import Path

from tests.chaos.jobs import JOBS
from tests.chaos.runner import run_trials


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--faults", type=int, default=100, help="how many trials to run")
    parser.add_argument("--first", type=int, default=0, help="the number of the first trial")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--job", action="append", choices=JOBS, help="all by default")
    given = parser.parse_args()

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    folder = Path(tempfile.mkdtemp(prefix="plait-chaos-"))
    numbers = range(given.first, given.first + given.faults)
    failed = 0
    for trial in run_trials(folder, given.seed, numbers, given.job or list(JOBS)):
        print(trial, flush=True)
        failed += trial.problem is not None
    print(f"{given.faults - failed} of {given.faults} faults left the result as it was")
    if failed:
        print(f"the services' logs are in {folder}")
        return 1
    shutil.rmtree(folder)
    return 0


if __name__ == "__main__":
    sys.exit(main())
