import json
import subprocess
import sys

PROGRAM = """
import logging
from plait_cli.logs import LogFormat, LogLevel, start_logging
start_logging("worker north", LogLevel.INFO, LogFormat.JSON)
logging.info("two\\nlines \\x1b[31m", extra={"job": "j1", "attempt": 2, "rank": 0})
logging.warning("about no job")
"""


def test_a_json_log_has_one_object_a_line_with_job_attempt_and_rank():
    logged = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, check=True).stderr
    first, second = map(json.loads, logged.splitlines())
    assert first.pop("time").endswith("+00:00")
    assert first == {
        "level": "info",
        "service": "worker north",
        "message": "two\nlines \x1b[31m",
        "job": "j1",
        "attempt": 2,
        "rank": 0,
    }
    assert set(second) == {"time", "level", "service", "message"}
