"""Editing Redis URLs: the login and the trusted CA. A URL is a secret, so no error quotes one."""

from pathlib import Path
from urllib.parse import parse_qsl, quote, urlencode, urlsplit

from plait.errors import InputError

USER_PREFIX = "plait-task."
TUNNEL_SCHEMES = ("plait+https://", "plait+http://", "relay://")

# redis-py's URL options that hold credentials.
_CREDENTIALS = ("username", "password", "ssl_certfile", "ssl_keyfile", "ssl_password")


def check_url(url: str, what: str = "the Redis URL") -> None:
    """Refuse a malformed URL, in which part of the password could be taken for the host."""
    if not url.startswith(("redis://", "rediss://", "unix://")):
        raise InputError(f"{what} must have a scheme, as in redis://127.0.0.1:6379 or rediss://")
    try:
        parts = urlsplit(url)
        is_valid = parts.port != 0 and not parts.fragment
    except ValueError:
        is_valid = False
    if not is_valid or (parts.scheme != "unix" and "@" in parts.path):
        raise InputError(f"{what} is not valid; percent-encode any / ? # [ ] in its password")


def anonymous(url: str) -> str:
    """The URL without any credential."""
    return _rebuild(url, "", [pair for pair in _options(url) if pair[0] not in _CREDENTIALS])


def as_user(url: str, user: str, password: str) -> str:
    """The URL with this login and no other credential."""
    bare = anonymous(url)
    return _rebuild(bare, f"{quote(user, safe='')}:{quote(password, safe='')}", _options(bare))


def redirect(assigned: str, own: str) -> str:
    """A worker's `own` URL for Redis, with the task's login if `assigned` has one."""
    login = _login(assigned)
    if not login.startswith(USER_PREFIX):
        return own
    return _rebuild(own, login, [pair for pair in _options(own) if pair[0] not in _CREDENTIALS[:2]])


def trusting(url: str, ca: str | Path | None) -> str:
    """The URL set to trust the certificate authority in the file `ca`, if it uses TLS."""
    if ca is None or not url.startswith("rediss://"):
        return url
    options = dict(_options(url)) | {"ssl_ca_certs": str(Path(ca).absolute())}
    return _rebuild(url, _login(url), list(options.items()))


def through_relay(url: str, path: str, hub: str) -> str:
    """The URL for using the login of `url` through the relay at `path`, which leads to `hub`."""
    parts, options = urlsplit(url), dict(_options(url))
    user = parts.username or quote(options.get("username", ""), safe="")
    password = parts.password or quote(options.get("password", ""), safe="")
    return f"relay://{user}:{password}@{quote(path)}?{urlencode({'to': hub})}"


def _login(url: str) -> str:
    return urlsplit(url).netloc.rpartition("@")[0]


def _options(url: str) -> list[tuple[str, str]]:
    return parse_qsl(urlsplit(url).query)


def _rebuild(url: str, login: str, options: list[tuple[str, str]]) -> str:
    parts = urlsplit(url)
    address = parts.netloc.rpartition("@")[2] + parts.path
    query = urlencode(options, safe="/", quote_via=quote)
    return f"{parts.scheme}://{login}{'@' * bool(login)}{address}{'?' * bool(query)}{query}"
