"""The coordinator behind a reverse proxy that serves it under a path prefix."""

import re
import shutil
from urllib.parse import urljoin

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from plait.api.client import Client
from plait.transport.server import free_port
from tests.support.cluster import Cluster
from tests.support.frontends import nginx


@pytest.mark.slow
def test_an_upload_that_is_refused_unread_keeps_its_status_behind_nginx(cluster, tmp_path):
    body, route = bytes(30 << 20), "/v1/tasks/j0/1/0/result"
    address = ("127.0.0.1", free_port())
    url = f"http://127.0.0.1:{address[1]}/plait"
    with nginx(tmp_path, address, cluster.url):
        for token, status in ((cluster.token, 409), ("plait_wrong", 401)):
            with cluster.http_as(token) as http:
                assert {http.put(url + route, content=body).status_code for _ in range(8)} == {
                    status
                }


@pytest.mark.slow
def test_every_address_works_behind_nginx(cluster, study, tmp_path):
    address = ("127.0.0.1", free_port())
    url = f"http://127.0.0.1:{address[1]}/plait"
    with nginx(tmp_path, address, cluster.url), cluster.http_as(cluster.token) as http:
        for _ in range(2):
            created = http.post(f"{url}/v1/jobs", json=study | {"name": "behind nginx"})
            assert created.headers["Location"] == f"/plait/v1/jobs/{created.json()['id']}"
            job = http.get(urljoin(url, created.headers["Location"]), params={"wait": 60}).json()
            assert job["state"] == "succeeded"

        first = http.get(f"{url}/v1/jobs/?limit=1", follow_redirects=True)
        assert first.url == f"{url}/v1/jobs?limit=1"
        second = http.get(first.url.copy_add_param("cursor", first.json()["next"])).json()
        with Client(url, cluster.token) as client:
            assert [j.id for j in client.jobs()][:2] == [job["id"], second["items"][0]["id"]]
            assert len(client.job(job["id"]).predict([{"x": 1}])["predictions"]) == 1

        [named] = re.findall(r"url: '(.*?)'", http.get(f"{url}/docs").text)
        document = urljoin(f"{url}/docs", named)
        [server] = http.get(document).json()["servers"]
        assert urljoin(document, server["url"]) == f"{url}/"

        with (
            sync_playwright() as playwright,
            playwright.chromium.launch(executable_path=shutil.which("chromium")) as browser,
        ):
            page = browser.new_page()
            page.goto(url)
            page.get_by_label("Token").fill(cluster.token)
            page.get_by_role("button", name="Sign in").click()
            page.get_by_role("link", name="behind nginx").first.click()
            expect(page.get_by_role("heading", name="y ~ x")).to_be_visible(timeout=30_000)


@pytest.mark.slow
def test_the_public_urls_path_is_the_prefix_whether_or_not_the_proxy_strips_it(tmp_path, redis_url):
    with Cluster(tmp_path, redis_url, public_url="https://example.org/a/b/") as cluster:
        for path in ("/v1/jobs/", "/a/b/v1/jobs/"):
            assert cluster.http.get(path).headers["Location"] == "/a/b/v1/jobs"
        assert cluster.http.get("/a/b/v1/jobs").json()["items"] == []
        assert httpx.get(f"{cluster.url}/a/b/v1/jobs", trust_env=False).status_code == 401


@pytest.mark.parametrize("prefix", ["//example.org", "https://example.org", "/a b", "/\\a"])
def test_a_prefix_that_is_no_plain_path_is_ignored(cluster, prefix):
    answer = cluster.http.get("/v1/jobs/", headers={"X-Forwarded-Prefix": prefix})
    assert answer.headers["Location"] == f"{cluster.url}/v1/jobs"
