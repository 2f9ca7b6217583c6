"""Makes groups take a given route. PLAIT_TEST_ROUTE names the one for a whole run of tests."""

import os

ENVIRONMENTS = {
    "redis": {"PLAIT_SHARED_MEMORY": "off"},
    "shared-memory": {"PLAIT_SHARED_MEMORY": "on"},
}
OF_THE_RUN = os.environ.get("PLAIT_TEST_ROUTE") or "redis"


def take(route, monkeypatch):
    for name, value in ENVIRONMENTS[route].items():
        monkeypatch.setenv(name, value)
