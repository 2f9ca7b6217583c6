"""The real programs that stand between a site and a hub: nginx, tinyproxy, Squid and a gateway."""

import os
import re
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import trustme

from tests.support.cluster import eventually
from tests.support.command import PLAIT, ROOT, environment

[LOCATION] = re.findall(r"```nginx\n(.*?)```", (ROOT / "docs/operating.md").read_text(), re.DOTALL)
HUB_NAME = "hub.test"
PROXY_USER, PROXY_PASSWORD = "plait", "secret"


def _is_listening(address):
    with suppress(OSError), socket.create_connection(address, 1):
        return True
    return False


@contextmanager
def listening(command, address, **options):
    """Runs a server until the block ends, and yields its process once it listens."""
    assert shutil.which(command[0]), f"this test needs {command[0]} on PATH"
    with subprocess.Popen(command, start_new_session=True, **options) as process:
        try:
            eventually(lambda: process.poll() is not None or _is_listening(address), command[0])
            assert process.poll() is None, f"{command} ended at once"
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def gateway(cluster, port):
    variables = environment(PLAIT_URL=cluster.url, PLAIT_REDIS_URL=cluster.redis_url)
    flags = ["--port", str(port), *(["--ca", cluster.ca] if cluster.ca else [])]
    return listening([*PLAIT, "gateway", *flags], ("127.0.0.1", port), env=variables)


def nginx(folder, address, upstream, certificates=None, location=LOCATION):
    """Serves `upstream` under /plait, by default with the manual's `location` block."""
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    folders = "".join(f"{kind}_temp_path {folder};" for kind in kinds)
    server = f"listen {address[0]}:{address[1]}"
    if certificates:
        server += f" ssl; ssl_certificate {certificates.cert}; "
        server += f"ssl_certificate_key {certificates.key}"
    config = folder / f"nginx-{address[1]}.conf"
    config.write_text(
        f"daemon off; master_process off; pid {config}.pid; events {{}} http {{ access_log off; "
        f"{folders} server {{ {server}; {location.replace('http://127.0.0.1:8470', upstream)} }} }}"
    )
    return listening(["nginx", "-e", "stderr", "-c", config], address)


def tinyproxy(folder, address, ports=(443,)):
    """Wants a password, and allows CONNECT only to `ports`."""
    lines = [f"Listen {address[0]}", f"Port {address[1]}", "LogLevel Critical", "MaxClients 100"]
    lines += [f"BasicAuth {PROXY_USER} {PROXY_PASSWORD}", *(f"ConnectPort {p}" for p in ports)]
    (folder / "tinyproxy.conf").write_text("\n".join([*lines, ""]))
    return listening(["tinyproxy", "-d", "-c", folder / "tinyproxy.conf"], address)


@contextmanager
def inspecting_squid(address, hub, hub_ca, passes_websockets=True):
    """Decrypts TLS, and signs for each host with an authority whose certificate it yields.

    Only it knows that `HUB_NAME` has the address `hub`.
    """
    with tempfile.TemporaryDirectory() as name:
        folder, authority = Path(name), trustme.CA(organization_name="Hospital")
        folder.chmod(0o777)  # Squid gives up root.
        authority.cert_pem.write_to_path(folder / "ca.pem")
        authority.private_key_pem.write_to_path(folder / "key.pem")
        shutil.copyfile(hub_ca, folder / "hub.pem")
        (folder / "hosts").write_text(f"{hub} {HUB_NAME}\n")
        signing = f"tls-cert={name}/ca.pem tls-key={name}/key.pem"
        (folder / "squid.conf").write_text(f"""
            http_port {address[0]}:{address[1]} ssl-bump {signing}
            sslcrtd_program /usr/lib/squid/security_file_certgen
            sslcrtd_children 1
            tls_outgoing_options cafile={name}/hub.pem
            ssl_bump bump all
            {"http_upgrade_request_protocols websocket allow all" * passes_websockets}
            http_access allow all
            hosts_file {name}/hosts
            cache deny all
            cache_mem 0 MB
            memory_cache_shared off
            access_log none
            cache_log /dev/null
            pid_filename none
            pinger_enable off
            netdb_filename none
            visible_hostname squid
            max_filedescriptors 1024
        """)
        # In an IPC namespace and /dev/shm of its own, so that it leaves no shared memory behind.
        start = f"mount -t tmpfs none /dev/shm && exec squid -N -d 0 -f {name}/squid.conf"
        with listening(["unshare", "--ipc", "--mount", "sh", "-c", start], address):
            yield folder / "ca.pem"
