"""Programs written against a release keep working, and what it stored still opens."""

import copy
import hashlib
import json
import re
import shutil
import sqlite3
from contextlib import closing

import pytest

from plait_coordinator.app import create_app
from tests.promises.names import names
from tests.promises.store import DESCENT, HERE
from tests.support.cluster import Cluster

STORED = json.loads((HERE / "openapi.json").read_text())
WORDING = {"description", "summary", "title", "operationId", "tags", "examples"}
NAMES = json.loads((HERE / "names.json").read_text())


def schemas_in(part):
    """The names of the stored schemas that `part` refers to, at any depth."""
    for name in re.findall(r'"#/components/schemas/([^"]+)"', json.dumps(part)):
        yield from (name, *schemas_in(STORED["components"]["schemas"][name]))


OPERATIONS = [operation for path in STORED["paths"].values() for operation in path.values()]
INPUTS = set(schemas_in([operation.get("requestBody") for operation in OPERATIONS]))
# A part that names a `source` has no `path`. Every part that the release could express has one.
EITHER_OR = {"/schemas/PartSpec": "path", "/schemas/Part": "path"}


def breaks(old, new, place=""):
    """Where `new` lacks something that `old` had, or asks for something that it did not."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old:
            if key == "required" and place in EITHER_OR:
                required = [name for name in old[key] if name != EITHER_OR[place]]
                yield from breaks(required, new.get(key), f"{place}/{key}")
            elif key not in WORDING or place.endswith("/properties"):
                yield from breaks(old[key], new.get(key), f"{place}/{key}")
        if place.removeprefix("/schemas/") in INPUTS and isinstance(
            wanted := new.get("required"), list
        ):
            yield from (
                f"{place} requires {name}" for name in wanted if name not in old.get("required", ())
            )
    elif isinstance(old, list) and isinstance(new, list):
        for item in old:
            if not any(not any(breaks(item, other, place)) for other in new):
                yield f"{place} lacks {item}"
        if place.endswith("/parameters"):
            known = {parameter["name"] for parameter in old}
            added = (p["name"] for p in new if p.get("required") and p["name"] not in known)
            yield from (f"{place} requires {name}" for name in added)
    elif old != new:
        yield f"{place} has changed"


def api_breaks(new):
    return [fault for part in ("paths", "components") for fault in breaks(STORED[part], new[part])]


def test_the_rest_api_has_all_that_it_had():
    assert api_breaks(create_app(None).openapi()) == []


@pytest.mark.parametrize(
    "change",
    [
        lambda api: api["paths"].pop("/v1/jobs/{id}/cancel"),
        lambda api: api["components"]["schemas"]["Job"]["properties"].pop("step"),
        lambda api: api["components"]["schemas"]["JobSpec"]["required"].append("seed"),
        lambda api: api["components"]["schemas"]["TokenRequest"]["required"].append("site"),
        lambda api: api["paths"]["/v1/jobs"]["get"]["parameters"].append(
            {"name": "owner", "required": True}
        ),
    ],
)
def test_a_break_is_seen(change):
    change(changed := copy.deepcopy(STORED))
    assert len(api_breaks(changed)) == 1


def name_breaks(new):
    for name, was in NAMES.items():
        if (now := new.get(name)) is None:
            yield f"{name} has gone"
            continue
        lost = {*was["required"], *was["optional"]} - {*now["required"], *now["optional"]}
        yield from (f"{name} lacks {each}" for each in lost)
        yield from (f"{name} requires {each}" for each in {*now["required"]} - {*was["required"]})
        if now["in_order"][: len(was["in_order"])] != was["in_order"]:
            yield f"{name} takes its arguments in another order"


def test_the_commands_take_all_that_they_took():
    assert list(name_breaks(names())) == []


@pytest.mark.parametrize(
    "change",
    [
        lambda now: now.pop("plait sites add"),
        lambda now: now["plait run"]["optional"].remove("--out"),
        lambda now: now["plait logs"]["optional"].remove("-f"),
        lambda now: now["plait jobs"]["optional"].remove("--only=failed"),
        lambda now: now["plait worker"]["required"].append("--slots"),
        lambda now: now["plait predict"]["in_order"].reverse(),
    ],
)
def test_a_lost_command_or_flag_is_seen(change):
    change(changed := names())
    assert len(list(name_breaks(changed))) == 1


@pytest.mark.parametrize("stored", sorted(HERE.glob("state-*")), ids=lambda folder: folder.name)
def test_a_stored_state_folder_opens_whole(stored, tmp_path, redis_url):
    shutil.copytree(stored / "artifacts", tmp_path / "state/artifacts")
    with closing(sqlite3.connect(tmp_path / "state/plait.db")) as database:
        database.executescript((stored / "plait.sql").read_text())
    with Cluster(tmp_path, redis_url) as cluster:
        client = cluster.client
        jobs = {job.name: client.job(job.id) for job in client.jobs()}
        assert client.dataset("penguins").map["shape"][0] == 168 + 124

        regression = jobs["regression"]
        digest = hashlib.sha256(regression.result_bytes()).hexdigest()
        assert regression.manifest()["result_sha256"] == digest
        assert regression.download("terms.csv", tmp_path).read_text().startswith("term,")
        intercept, slope, _ = (term["estimate"] for term in regression.result()["terms"])
        [weight] = regression.predict([{"flipper_length_mm": 200, "sex": "female"}])["predictions"]
        assert weight == pytest.approx(intercept + 200 * slope)

        assert regression.manifest()["sums"] == "plain"

        old_worker = cluster.http.get("/v1/workers").json()["items"][0]["id"]
        beat = cluster.http.post(f"/v1/workers/{old_worker}/heartbeat", json={})
        assert (beat.status_code, "upgrade the older" in beat.text) == (409, True)

        cluster.add_worker("north")
        resumed = jobs["descent"].resume()
        assert resumed.result() == client.submit(DESCENT).result()
        assert resumed.manifest()["attempts"][0]["from_step"] > 0
        assert resumed.manifest()["sums"] == resumed.status().spec["sums"] == "plain"
