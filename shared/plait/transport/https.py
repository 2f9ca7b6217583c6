"""How a site reaches the coordinator: its address, the proxy on the way, and whom to trust.

Calls to the REST API and the tunnel both use this, so they always take the same way.
"""

import ipaddress
import ssl
from contextlib import suppress
from pathlib import Path
from urllib import request

import httpx

from plait.errors import InputError

# Advice by OpenSSL's verification code (X509_V_ERR_*).
_CERTIFICATE_ADVICE = {
    (2, 7, 18, 19, 20, 21): "name the authority that issued this certificate in PLAIT_CA",
    (9, 10): "renew it or its authority's certificate, or correct this machine's clock",
    (62, 64): "use a host name that it lists, or have it issued for this one",
}
_FORM_ADVICE = (
    "have it and its authority's certificate issued as under 'Certificates' in "
    "docs/deployment.md, since Python 3.13 and later check their extensions strictly"
)


def parse_address(url: str) -> httpx.URL:
    try:
        address = httpx.URL(url)
    except httpx.InvalidURL as error:
        raise InputError(f"the coordinator's URL is not valid: {error}") from None
    if address.scheme not in ("http", "https") or not address.host:
        raise InputError(f"the coordinator's URL must start with http:// or https://, not {url!r}")
    return address


def proxy_for(address: httpx.URL) -> httpx.Proxy | None:
    """The proxy that the environment names for this address. Loopback never has one.

    httpx would parse every proxy variable, and fail on one that does not concern this address.
    """
    proxies = request.getproxies()
    url = proxies.get(address.scheme) or proxies.get("all")
    direct = f"localhost,127.0.0.0/8,::1,{proxies.get('no', '')}".replace(",", " ").split()
    if not url or any(_matches(address, entry) for entry in direct):
        return None
    try:
        return httpx.Proxy(url if "://" in url else f"http://{url}")
    except (ValueError, httpx.InvalidURL):
        raise InputError(  # httpx's message may quote the proxy's password.
            f"{address.scheme.upper()}_PROXY or ALL_PROXY is not a valid http, https or socks5 "
            f"URL; correct it, or add {address.host} to NO_PROXY"
        ) from None


def _matches(address: httpx.URL, entry: str) -> bool:
    """Whether an entry of NO_PROXY, which is a network, a domain or `*`, covers the address."""
    with suppress(ValueError):
        network = ipaddress.ip_network(entry.strip("[]"), strict=False)
        return ipaddress.ip_address(address.host) in network
    host = f"{address.host}:{address.port or {'http': 80, 'https': 443}[address.scheme]}"
    domain = {"no": entry.rpartition("://")[2].removeprefix("*.")}
    return bool(request.proxy_bypass_environment(host, domain))  # type: ignore[attr-defined]


def tls_context(address: httpx.URL, ca: str | Path | None) -> ssl.SSLContext:
    if address.scheme == "http":
        # Plain HTTP needs no authorities, and loading them costs each task tens of milliseconds.
        return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if ca is None:
        return httpx.create_ssl_context()
    try:
        return ssl.create_default_context(cafile=ca)
    except OSError as error:
        raise InputError(f"cannot load the certificate authority in {ca}: {error}") from None


def authorization(token: str | None) -> dict[str, str]:
    """The header that carries a token, if there is one."""
    token = (token or "").strip()
    if not (token.isascii() and token.isprintable()):
        raise InputError("the token holds characters that no token has; copy it again")
    return {"Authorization": f"Bearer {token}"} if token else {}


def explain_certificate(error: BaseException | None) -> str | None:
    """If a refused certificate caused `error`, the words "is not trusted (cause); remedy"."""
    while error is not None and not isinstance(error, ssl.SSLCertVerificationError):
        error = error.__cause__ or error.__context__
    if error is None:
        return None
    advice = (text for codes, text in _CERTIFICATE_ADVICE.items() if error.verify_code in codes)
    return f"is not trusted ({error.verify_message}); {next(advice, _FORM_ADVICE)}"
