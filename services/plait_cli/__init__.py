"""The `plait` command and the local cluster.

Commands import what they need when they run, so that `plait --help` starts quickly.
"""

import os
import sys

from plait.errors import PlaitError
from plait_cli.app import app
from plait_cli.options import read_secret_files
from plait_cli.terminal import say


def main() -> None:
    """Exit with 0 when done, 1 on a failure, 2 on wrong usage and 130 when interrupted."""
    try:
        read_secret_files(os.environ)
        app(prog_name="plait")
    except (PlaitError, OSError) as error:
        say(f"Error: {error}")
        sys.exit(1)
