import json
import socket
from contextlib import closing

import httpx
import pytest

from plait.api.errors import ApiError
from plait.errors import InputError
from plait_coordinator.settings import Settings
from plait_coordinator.store import CoordinatorStore

MIB = 1 << 20


@pytest.mark.parametrize(
    ("route", "size", "has_token", "status"),
    [
        ("POST /v1/jobs", 16 * MIB + 1, True, 413),
        ("PUT /v1/files/big", 20 * MIB + 1, True, 413),
        ("PUT /v1/files/big", 1 << 60, True, 413),
        ("POST /v1/jobs", 100, False, 401),
    ],
)
def test_the_refusal_comes_before_any_of_the_body_is_sent(enrolled, route, size, has_token, status):
    head = [f"{route} HTTP/1.1", "Host: plait", f"Content-Length: {size}"]
    head += [f"Authorization: Bearer {enrolled.token}"] * has_token
    with socket.create_connection(("127.0.0.1", httpx.URL(enrolled.url).port), 30) as line:
        line.sendall("\r\n".join([*head, "", ""]).encode())
        assert line.recv(1000).startswith(b"HTTP/1.1 %d" % status)


@pytest.mark.parametrize(("method", "path"), [("POST", "/v1/jobs"), ("PUT", "/v1/files/big")])
def test_a_body_of_no_stated_length_is_cut_off_at_the_limit(enrolled, method, path):
    answer = enrolled.http.request(method, path, content=(bytes(MIB) for _ in range(21)))
    assert (answer.status_code, answer.json()["status"]) == (413, 413)
    assert "big" not in enrolled.http.get("/v1/files").text


def test_an_upload_may_fill_its_limit_and_the_client_is_told_of_one_beyond(enrolled, tmp_path):
    (tmp_path / "file").write_bytes(bytes(20 * MIB))
    assert enrolled.client.put_file("full", tmp_path / "file").size == 20 * MIB
    (tmp_path / "file").write_bytes(bytes(20 * MIB + 1))
    with pytest.raises(ApiError, match="limit of 20 MiB"):
        enrolled.client.put_file("full", tmp_path / "file")
    enrolled.client.delete_file("full")


@pytest.mark.parametrize(
    "url", ["redis://:hunter/2@host", "redis://:hunter#2@host", "redis://:[hunter@host", "hunter"]
)
def test_a_bad_redis_url_is_refused_without_its_password(tmp_path, url):
    with pytest.raises(InputError, match="Redis URL") as refusal:
        Settings(tmp_path, url)
    assert "hunter" not in str(refusal.value)


@pytest.mark.parametrize("url", ["postgresql://u:hunter", "postgresql://u:a@hunter@h/d", "hunter"])
def test_a_bad_database_url_is_refused_without_its_password(tmp_path, url):
    with (
        pytest.raises(InputError, match="database URL") as refusal,
        closing(CoordinatorStore(tmp_path, url)),
    ):
        pass
    assert "hunter" not in str(refusal.value)


def test_what_one_site_registers_cannot_break_the_routes_of_others(enrolled):
    odd = {"name": "descent", "version": "0", "summary": "", "builtin": False}
    odd["params"] = {"additionalProperties": True, "type": 3}
    known = {"protocol": 2, "site": "odd", "slots": 1, "version": "1", "policy": "open"}

    def register(host):
        body = json.dumps(known | {"host": host, "algorithms": [odd]})
        headers = {"Content-Type": "application/json"}
        return enrolled.http.put("/v1/workers/odd", content=body, headers=headers).status_code

    assert (register("\ud800"), register("\0")) == (422, 200)
    assert "\0" in [worker.host for worker in enrolled.client.workers()]
    enrolled.client.submit({"algorithm": "descent", "tasks": 100}).cancel()
    enrolled.client.remove_site("odd")
