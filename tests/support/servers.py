"""Real Redis set-ups beyond one plain server: TLS with a private CA, a cluster, and Valkey."""

import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import redis
import trustme

from plait.transport.server import LocalRedis, find_server, free_port

_SLOTS = 16384


@dataclass(frozen=True)
class Certificates:
    """A private CA, and a certificate from it for `names`, or for 127.0.0.1 and localhost."""

    ca: Path
    cert: Path
    key: Path

    @classmethod
    def make(cls, folder, *names):
        authority = trustme.CA()
        issued = authority.issue_cert(*names or ("127.0.0.1", "localhost"))
        made = cls(folder / "ca.pem", folder / "cert.pem", folder / "key.pem")
        authority.cert_pem.write_to_path(made.ca)
        issued.cert_chain_pems[0].write_to_path(made.cert)
        issued.private_key_pem.write_to_path(made.key)
        return made


@contextmanager
def tls_redis(certificates):
    """Yields a rediss:// URL that does not name the CA."""
    port = free_port()
    with LocalRedis(
        f"tls-port {port}",
        f"tls-cert-file {certificates.cert}",
        f"tls-key-file {certificates.key}",
        "tls-auth-clients no",
    ) as server:
        yield server.url.replace("redis://", "rediss://").replace(f":{server.port}", f":{port}")


def valkey():
    """The server of the `embedded` extra, not yet started."""
    with mock.patch.dict("os.environ", PATH=""):
        return LocalRedis(server=find_server())


def form_cluster(clients, addresses):
    """Share the slots out evenly. An address is a node's host, port and bus port."""
    for index, client in enumerate(clients):
        first, last = (_SLOTS * i // len(clients) for i in (index, index + 1))
        client.execute_command("CLUSTER", "ADDSLOTSRANGE", first, last - 1)
        client.execute_command("CLUSTER", "SET-CONFIG-EPOCH", index + 1)
    for address in addresses[1:]:
        clients[0].execute_command("CLUSTER", "MEET", *address)
    deadline = time.monotonic() + 60
    while not all(b"cluster_state:ok" in c.execute_command("CLUSTER", "INFO") for c in clients):
        assert time.monotonic() < deadline, "the cluster did not form"
        time.sleep(0.05)


@contextmanager
def redis_cluster(shards=3):
    """Yields the nodes. Any one's URL reaches the cluster, and a restarted node rejoins it."""
    with ExitStack() as stack:
        nodes, addresses = [], []
        for _ in range(shards):
            bus = free_port()
            settings = ("cluster-enabled yes", f"cluster-port {bus}")
            password = nodes[0].password if nodes else None
            nodes.append(stack.enter_context(LocalRedis(*settings, password=password)))
            addresses.append(("127.0.0.1", nodes[-1].port, bus))
        clients = [stack.enter_context(redis.Redis.from_url(n.url, protocol=2)) for n in nodes]
        form_cluster(clients, addresses)
        yield nodes


@contextmanager
def tls_cluster(certificates, host):
    """Yields the URL, by `host`, of two nodes that announce 127.0.0.1 and their TLS ports."""
    with ExitStack() as stack:
        clients, addresses = [], []
        for _ in range(2):
            port, bus = free_port(), free_port()
            node = LocalRedis(
                *("cluster-enabled yes", f"cluster-port {bus}", "cluster-announce-ip 127.0.0.1"),
                *("tls-cluster yes", f"tls-port {port}", "tls-auth-clients no"),
                f"tls-cert-file {certificates.cert}",
                f"tls-key-file {certificates.key}",
                f"tls-ca-cert-file {certificates.ca}",
                password="secret",
            )
            stack.enter_context(node)
            clients.append(stack.enter_context(redis.Redis.from_url(node.url, protocol=2)))
            addresses.append(("127.0.0.1", port, bus))
        form_cluster(clients, addresses)
        yield f"rediss://:secret@{host}:{port}"


@contextmanager
def demoted(server):
    """Makes `server` a replica of a new primary, as a failover does, and then promotes it again."""
    with (
        LocalRedis("repl-diskless-sync-delay 0", password=server.password) as primary,
        redis.Redis.from_url(server.url, protocol=2) as client,
    ):
        client.config_set("masterauth", server.password)
        client.replicaof("127.0.0.1", primary.port)
        try:
            yield
        finally:
            client.replicaof("NO", "ONE")
