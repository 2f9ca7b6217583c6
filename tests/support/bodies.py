"""Large and awkward bodies for every route that takes JSON, made from the OpenAPI document."""

import json
import resource

from plait.api.work import PROTOCOL
from tests.support.cluster import eventually

JSON = {"Content-Type": "application/json"}
_NUMBERS = {"type": "array", "items": {"type": "number"}}
_PARAMS = {"properties": {"x": {"anyOf": [_NUMBERS, {"type": "null"}]}}}


def registration(site, slots=1, params=_PARAMS, name="fit"):
    """What a worker with one algorithm would send."""
    algorithm = {"name": name, "version": "1", "summary": "", "builtin": False, "params": params}
    about = {"protocol": PROTOCOL, "host": "", "version": "", "policy": "open"}
    return about | {"site": site, "slots": slots, "algorithms": [algorithm]}


def cap_memory(cluster, megabytes):
    resource.prlimit(cluster.coordinator.pid, resource.RLIMIT_DATA, (megabytes << 20,) * 2)


def good_requests(cluster):
    """For each method and route with a JSON body, a real path and a body that it accepts."""
    cluster.http.put("/v1/workers/held", json=registration("here")).raise_for_status()
    job = cluster.client.submit({"algorithm": "fit", "tasks": 1})
    eventually(lambda: job.status().state == "running", "the job to start")
    task, route = f"/v1/tasks/{job.id}/1/0", "/v1/tasks/{job}/{attempt}/{rank}"
    dataset = {"parts": [{"site": "here", "path": "a.csv"}]}
    line = {"number": 0, "time": 0, "level": "INFO", "message": ""}
    report = {"task": [job.id, 1, 0], "logs": [line]}
    spec = {"algorithm": "fit", "dataset": dataset, "params": {"x": [1]}}
    return {
        "POST /v1/jobs": ("/v1/jobs", spec),
        "POST /v1/jobs/{id}/predict": ("/v1/jobs/j0/predict", {"rows": [{"x": 1}]}),
        "POST /v1/jobs/{id}/resume": (f"/v1/jobs/{job.id}/resume", {"add": dataset["parts"]}),
        "PUT /v1/datasets/{name}": ("/v1/datasets/d", dataset),
        "POST /v1/sites": ("/v1/sites", {"name": "s"}),
        "POST /v1/tokens": ("/v1/tokens", {"name": "t", "role": "reader"}),
        f"PUT {route}/start": (f"{task}/start", {"fingerprint": None, "environment": {"a": ""}}),
        f"PUT {route}/records/{{kind}}/{{name}}": (f"{task}/records/k/n", {"a": 1}),
        "POST /v1/workers/{id}/heartbeat": ("/v1/workers/held/heartbeat", {"tasks": [report]}),
        "PUT /v1/workers/{id}": ("/v1/workers/other", registration("there", name="other")),
    }


def awkward_values(size):
    """JSON texts of at most about `size` bytes, by name."""
    return {
        "long list": "[" + ",".join(["[1]"] * (size // 4)) + "]",
        "list of objects": "[" + ",".join(['{"a":[]}'] * (size // 9)) + "]",
        "many keys": "{" + ",".join(f'"k{n:06x}":[1]' for n in range(size // 14)) + "}",
        "long text": f'"{"ab" * (size // 2)}"',
        "long key": f'{{"{"ab" * (size // 2)}":1}}',
        "deep": "[" * 250 + "]" * 250,
        "very deep": "[" * (size // 2) + "]" * (size // 2),
        "long number": "9" * 400,
    }


def templates(api, requests):
    """Each route's good body, once for each place in it, with `"HOLE"` at that place."""

    def holes(schema, good):
        if "$ref" in schema:
            schema = api["components"]["schemas"][schema["$ref"].rpartition("/")[2]]
        yield "HOLE"
        for branch in schema.get("anyOf", ()):
            yield from holes(branch, good)
        if schema.get("type") == "array" and isinstance(schema.get("items"), dict):
            first = good[0] if isinstance(good, list) else None
            yield from ([hole] for hole in holes(schema["items"], first))
        elif schema.get("type") == "object":
            good = good if isinstance(good, dict) else {}
            fields = schema.get("properties") or {next(iter(good), "a"): {}}
            for name, field in fields.items():
                yield from (good | {name: hole} for hole in holes(field, good.get(name)))

    for route, methods in api["paths"].items():
        for method, operation in methods.items():
            content = operation.get("requestBody", {}).get("content", {})
            if body := content.get("application/json"):
                path, good = requests[f"{method.upper()} {route}"]
                for text in dict.fromkeys(map(json.dumps, holes(body["schema"], good))):
                    yield method.upper(), path, body["schema"], text
