"""The manifests, and a real API server to judge them, in a network namespace of its own."""

import os
import secrets
import shutil
import subprocess
from contextlib import ExitStack

import yaml

from tests.support.cluster import eventually
from tests.support.command import ROOT, TOOLS
from tests.support.compose import output_of

MANIFESTS = ROOT / "deploy/kubernetes"
OVERLAYS = ["base", *sorted(f"overlays/{each.name}" for each in (MANIFESTS / "overlays").iterdir())]


def program(name):
    found = shutil.which(name, path=TOOLS) or shutil.which(name)
    assert found, f"{name} is needed: put it on PATH, or run `make test-slow` with micromamba"
    return found


def render(overlay):
    """The objects that `kubectl apply -k` would send."""
    text = output_of([program("kubectl"), "kustomize", MANIFESTS / overlay])
    return list(yaml.safe_load_all(text))


def of_kind(objects, *kinds):
    return [each for each in objects if each["kind"] in kinds]


def workloads(objects):
    return {
        each["metadata"]["name"]: each for each in of_kind(objects, "Deployment", "StatefulSet")
    }


class ApiServer(ExitStack):
    """etcd and kube-apiserver. They see only their own loopback, so the ports are always free."""

    def __init__(self, folder):
        super().__init__()
        self._folder = folder
        self._token = secrets.token_hex(16)

    def start(self):
        is_root = os.geteuid() == 0
        unshare = ["unshare", "--net", *([] if is_root else ["--map-root-user"])]
        # The namespace's first process says when it exists, and holds it until its stdin closes.
        holder = subprocess.Popen(
            [*unshare, "sh", "-ec", "ip link set lo up; echo up; exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self.enter_context(holder)
        assert holder.stdout.readline() == b"up\n"
        self._inside = ["nsenter", "--target", str(holder.pid), "--net"]
        self._inside += [] if is_root else ["--user", "--preserve-credentials"]

        key, tokens = self._folder / "accounts.key", self._folder / "tokens.csv"
        output_of(["openssl", "genrsa", "-out", key, "2048"])
        tokens.write_text(f"{self._token},admin,1,system:masters\n")
        self._spawn("etcd", f"--data-dir={self._folder / 'etcd'}", "--unsafe-no-fsync")
        server = self._spawn(
            "kube-apiserver",
            "--etcd-servers=http://127.0.0.1:2379",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            "--service-cluster-ip-range=10.96.0.0/24",
            "--service-account-issuer=https://localhost",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
            f"--token-auth-file={tokens}",
            f"--cert-dir={self._folder}",
        )

        def is_ready():
            assert server.poll() is None, (self._folder / "kube-apiserver.log").read_text()[-3000:]
            return self.kubectl("get", "--raw=/readyz").returncode == 0

        eventually(is_ready, "the API server", timeout=180)
        return self

    def _spawn(self, name, *arguments):
        log = self.enter_context((self._folder / f"{name}.log").open("w"))
        command = [*self._inside, program(name), *arguments]
        process = self.enter_context(subprocess.Popen(command, stdout=log, stderr=log))
        self.callback(process.kill)
        return process

    def kubectl(self, *arguments, text=""):
        command = [
            *self._inside,
            program("kubectl"),
            f"--kubeconfig={os.devnull}",
            f"--cache-dir={self._folder / 'cache'}",
            "--server=https://127.0.0.1:6443",
            f"--certificate-authority={self._folder / 'apiserver.crt'}",
            f"--token={self._token}",
        ]
        return subprocess.run([*command, *arguments], input=text, capture_output=True, text=True)

    def apply(self, objects):
        """Apply strictly, under a new name for the namespace, so that tests do not meet."""
        name = f"plait-{secrets.token_hex(4)}"
        for each in objects:
            field = "name" if each["kind"] == "Namespace" else "namespace"
            assert each["metadata"][field] == "plait"
            each["metadata"][field] = name
        strictly = ["--server-side", "--validate=strict", "--warnings-as-errors"]
        return self.kubectl("apply", *strictly, "-f", "-", text=yaml.safe_dump_all(objects))
