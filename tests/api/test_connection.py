"""What a connection makes of proxies and certificates. Every server is the test's, on loopback."""

import io
import os
import socket
import ssl
import subprocess
from contextlib import closing

import pytest

from plait.api.connection import Connection
from plait.api.errors import ApiError, UnreachableError
from plait.errors import InputError
from tests.docs.elsewhere import to_follow
from tests.support.servers import Certificates
from tests.support.web import HEALTHY, page, serving


def call(url, ca=None, method="GET", patience=0):
    with closing(Connection(url, "t", ca, patience=patience)) as connection:
        return connection.call(method, "/healthz")


@pytest.mark.parametrize("method", ["GET", "DELETE"])
@pytest.mark.parametrize(
    "foreign",
    [
        *map(page, [200, 302, 401, 403, 404, 409, 500, 507, 521]),
        (404, {"Content-Type": "application/json"}, b'{"detail": "Not Found"}'),
        (404, {"Content-Type": "application/problem+json"}, b"[]"),
    ],
)
def test_an_answer_that_is_not_the_coordinators_is_an_outage(foreign, method):
    answers = [HEALTHY, foreign, foreign, foreign]
    with serving(lambda *_: answers.pop()) as url:
        with pytest.raises(UnreachableError, match=f"another server answered {foreign[0]}"):
            call(url, method=method)
        assert call(url, method=method, patience=30) == HEALTHY[2]


def test_a_proxys_page_is_not_downloaded_as_the_file():
    with (
        serving(lambda *_: page(200)) as url,
        closing(Connection(url, "t", patience=0)) as connection,
        pytest.raises(UnreachableError),
    ):
        connection.download("/file", io.BytesIO())


def test_a_proxys_limit_on_bodies_is_named_at_once():
    with (
        serving(lambda *_: page(413)) as url,
        pytest.raises(ApiError, match="client_max_body_size"),
    ):
        call(url, patience=600)


@pytest.fixture
def path_taken(monkeypatch):
    """Calls a coordinator under a name that is not loopback's, and tells who answered."""
    resolve = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda _, *rest: resolve("127.0.0.1", *rest))
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with (
        serving(lambda *_: (*HEALTHY[:2], b"direct")) as url,
        serving(lambda *_: (*HEALTHY[:2], b"proxy")) as proxy,
    ):

        def path_taken(host, **variables):
            for name, value in variables.items():
                monkeypatch.setenv(name, value.format(proxy=proxy))
            return call(url.replace("127.0.0.1", host)).decode()

        yield path_taken


@pytest.mark.parametrize(
    ("host", "no_proxy", "path"),
    [
        ("plait.test", "", "proxy"),
        ("plait.test", "fd00::/8,[::1],10.0.0.0/8,lait.test,plait.test:1", "proxy"),
        ("plait.test", "fd00::/8, plait.test", "direct"),
        ("plait.test", ".test", "direct"),
        ("plait.test", "*.test", "direct"),
        ("plait.test", "other,*", "direct"),
        ("192.0.2.1", "192.0.2.0/24", "direct"),
        ("localhost", "", "direct"),
        ("127.0.0.1", "", "direct"),
    ],
)
def test_no_proxy_takes_domains_and_networks(path_taken, host, no_proxy, path):
    assert path_taken(host, HTTP_PROXY="{proxy}", NO_PROXY=no_proxy) == path


@pytest.mark.parametrize(
    ("proxy", "cause"),
    [("socks5://ada:secret@127.0.0.1:1", "socksio"), ("ftp://ada:secret@x", "not a valid")],
)
def test_a_proxy_that_cannot_be_used_is_an_error_only_where_it_applies(path_taken, proxy, cause):
    with pytest.raises(InputError, match=f"{cause}.*plait.test to NO_PROXY") as raised:
        path_taken("plait.test", ALL_PROXY=proxy)
    assert "secret" not in str(raised.value)
    assert path_taken("plait.test", HTTP_PROXY="{proxy}") == "proxy"
    assert path_taken("plait.test", NO_PROXY="plait.test") == "direct"


@pytest.fixture
def as_python_3_13(monkeypatch):
    create = ssl.create_default_context

    def strict(*arguments, **options):
        context = create(*arguments, **options)
        context.verify_flags |= ssl.VERIFY_X509_STRICT | ssl.VERIFY_X509_PARTIAL_CHAIN
        return context

    monkeypatch.setattr(ssl, "create_default_context", strict)


def follow_recipe(folder, without=""):
    [recipe] = [block.text for block in to_follow("docs/deployment.md") if "openssl" in block.text]
    assert without in recipe
    recipe = recipe.replace("DNS:plait.example.org", "IP:127.0.0.1").replace(without, "")
    subprocess.run(["sh", "-ec", recipe], cwd=folder, check=True, capture_output=True)
    return Certificates(*(folder / f"{name}.pem" for name in ("ca", "cert", "key")))


def test_the_manuals_certificates_pass_strict_checks_for_their_names(tmp_path, as_python_3_13):
    made = follow_recipe(tmp_path)
    with serving(lambda *_: HEALTHY, made) as url:
        assert call(url, made.ca) == HEALTHY[2]
        with pytest.raises(InputError, match=r"Hostname mismatch.*a host name that it lists"):
            call(url.replace("127.0.0.1", "localhost"), made.ca)
        with pytest.raises(InputError, match=r"local issuer.*in PLAIT_CA"):
            call(url)


def test_a_ca_without_a_key_usage_is_named_as_the_cause(tmp_path, as_python_3_13):
    made = follow_recipe(tmp_path, without='-addext "keyUsage=critical,keyCertSign,cRLSign"')
    with serving(lambda *_: HEALTHY, made) as url, pytest.raises(InputError) as raised:
        call(url, made.ca)
    raised.match(r"does not include key usage.*docs/deployment.md")
    assert "PLAIT_CA" not in str(raised.value)
