"""Runs the pods of Kubernetes manifests as Docker containers, on a network of their own.

Commands, variables, users, mounts, memory limits, probes and service names all come from the
manifests. The caller supplies what a cluster's owner would: secrets, images and the data folder.
"""

import json
import re
import secrets
import subprocess
from contextlib import ExitStack

from tests.support.cluster import eventually
from tests.support.compose import output_of
from tests.support.kubernetes import of_kind, workloads

_NEW_VOLUME = "type=volume,volume-nocopy,volume-opt=type=tmpfs,volume-opt=device=tmpfs"
_GET = "import sys, urllib.request as web; web.urlopen(sys.argv[1])"


def _expand(text, variables):
    """As the kubelet does it, except that a name which is not defined by then is an error."""
    return re.sub(r"\$\((\w+)\)", lambda match: variables[match[1]], text)


class Pods(ExitStack):
    def __init__(self, folder, images, data):
        super().__init__()
        self._folder, self._images, self._data = folder, images, data
        self.secrets = {}
        self.network = f"plaittest{secrets.token_hex(4)}"
        output_of(["docker", "network", "create", self.network])
        self.callback(output_of, ["docker", "network", "rm", self.network])

    def start(self, objects, name, ordinal=0):
        """Start one pod of the workload `name`."""
        template = workloads(objects)[name]["spec"]["template"]
        spec, hostname = template["spec"], f"{name}-{ordinal}"
        [container] = spec["containers"]
        maps = {each["metadata"]["name"]: each["data"] for each in of_kind(objects, "ConfigMap")}
        variables = self._variables(container, maps, hostname)
        user, confinement = spec["securityContext"], container["securityContext"]
        assert confinement["readOnlyRootFilesystem"]

        options = ["--read-only", f"--network={self.network}", f"--hostname={hostname}"]
        options += [f"--user={user['runAsUser']}:{user['runAsGroup']}"]
        options += [f"--memory={container['resources']['limits']['memory'].removesuffix('i')}"]
        options += [f"--cap-drop={each}" for each in confinement["capabilities"]["drop"]]
        options += [f"--env={key}={value}" for key, value in variables.items()]
        options += self._mounts(spec, container, maps)
        for service in of_kind(objects, "Service"):
            if service["spec"]["selector"].items() <= template["metadata"]["labels"].items():
                alias = service["metadata"]["name"]
                options += [f"--network-alias={alias}", f"--network-alias={hostname}.{alias}"]
        for port in container.get("ports", []):
            if port["name"] == "http":
                options += [f"--publish=127.0.0.1::{port['containerPort']}"]
        words = [*container.get("command", []), *container.get("args", [])]
        words = [_expand(word, variables) for word in words]
        if "command" in container:
            options += [f"--entrypoint={words.pop(0)}"]

        image = self._images[container["image"]]
        pod = Pod(output_of(["docker", "create", *options, image, *words]).strip(), spec)
        self.callback(pod.remove)
        output_of(["docker", "start", pod.id])
        return pod

    def _variables(self, container, maps, hostname):
        variables = {}
        for source in container.get("envFrom", []):
            variables |= maps[source["configMapRef"]["name"]]
        for entry in container["env"]:
            match entry.get("valueFrom"):
                case None:
                    value = _expand(entry["value"], variables)
                case {"secretKeyRef": {"name": name, "key": key}}:
                    value = self.secrets[name][key]
                case {"configMapKeyRef": {"name": name, "key": key}}:
                    value = maps[name][key]
                case {"fieldRef": {"fieldPath": "metadata.name"}}:
                    value = hostname
                case {"resourceFieldRef": {"resource": "requests.cpu"}}:
                    value = container["resources"]["requests"]["cpu"]
                case other:
                    raise AssertionError(f"no way to supply {other}")
            variables[entry["name"]] = value
        return variables

    def _mounts(self, spec, container, maps):
        volumes = {each["name"]: each for each in spec.get("volumes", [])}
        for mount in container.get("volumeMounts", []):
            path, mode = mount["mountPath"], "ro" if mount.get("readOnly") else "rw"
            match volumes.get(mount["name"]):
                case {"persistentVolumeClaim": {"claimName": "data"}}:
                    yield f"--volume={self._data}:{path}:{mode}"
                case None | {
                    "persistentVolumeClaim": _
                }:  # a new claim, which only fsGroup makes writable
                    owner = f"uid=0,gid={spec['securityContext']['fsGroup']},mode=2775"
                    yield f'--mount=dst={path},{_NEW_VOLUME},"volume-opt=o={owner}"'
                case {"emptyDir": _}:
                    yield f"--tmpfs={path}:exec,mode=777"
                case {"configMap": {"name": name, **rest}}:
                    assert name in maps or rest["optional"]
                    folder = self._folder / name
                    folder.mkdir(mode=0o755, exist_ok=True)
                    for key, text in maps.get(name, {}).items():
                        (folder / key).write_text(text)
                    yield f"--volume={folder}:{path}:{mode}"
                case other:
                    raise AssertionError(f"no way to supply {other}")


class Pod:
    def __init__(self, id, spec):
        self.id, self.spec = id, spec
        [self._container] = spec["containers"]

    def inspect(self):
        return json.loads(output_of(["docker", "inspect", self.id]))[0]

    def run(self, *command):
        return output_of(["docker", "exec", self.id, *command]).strip()

    def url(self):
        [[binding]] = filter(None, self.inspect()["NetworkSettings"]["Ports"].values())
        return f"http://127.0.0.1:{binding['HostPort']}"

    def passes(self, probe_name):
        probe = self._container[probe_name]
        if get := probe.get("httpGet"):
            ports = {each["name"]: each["containerPort"] for each in self._container["ports"]}
            command = ["python", "-c", _GET, f"http://127.0.0.1:{ports[get['port']]}{get['path']}"]
        else:
            command = probe["exec"]["command"]
        done = subprocess.run(["docker", "exec", self.id, *command], capture_output=True)
        return done.returncode == 0

    def wait_until_ready(self):
        pending = [key for key in self._container if key.endswith("Probe")]

        def is_ready():
            assert self.inspect()["State"]["Running"], self.logs()
            # Each try costs a process in the container, so a probe that has passed is left alone.
            while pending and self.passes(pending[0]):
                pending.pop(0)
            return not pending

        eventually(is_ready, f"the probes of {self._container['name']}", timeout=120)

    def stop(self):
        """SIGTERM, then SIGKILL after the grace period. Returns the exit status."""
        grace = self.spec.get("terminationGracePeriodSeconds", 30)
        output_of(["docker", "stop", "-t", str(grace), self.id])
        return self.inspect()["State"]["ExitCode"]

    def logs(self):
        command = ["docker", "logs", "--tail=30", self.id]
        return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT).stdout

    def remove(self):
        print(self.logs().decode())
        subprocess.run(["docker", "rm", "--force", "--volumes", self.id], capture_output=True)
