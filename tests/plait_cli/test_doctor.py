import json

import pytest

from plait.api.work import PROTOCOL
from tests.support.web import HEALTHY, page, serving


@pytest.mark.parametrize(("upload_status", "failed"), [(413, ["proxy"]), (502, [])])
def test_only_a_proxys_413_fails_the_upload_check(plait, upload_status, failed):
    """Behind nginx an older coordinator gives 502, because it does not read this upload."""
    status = {"name": "ada", "role": "reader", "site": None, "version": "0", "protocol": PROTOCOL}

    def answer(request, body):
        return (
            page(upload_status)
            if body
            else (*HEALTHY[:2], json.dumps(status | {"redis": None}).encode())
        )

    with serving(answer) as url:
        findings = json.loads(plait("doctor", "--json", PLAIT_URL=url, PLAIT_TOKEN="t").out)
    assert [each["check"] for each in findings if each["verdict"] == "failed"] == failed
