"""The bytes that the sites upload for one checkpoint of `finetune`, with LoRA on distilgpt2."""

import json
from collections.abc import Iterator

from benchmarks.figures import Figure
from benchmarks.jobs import cluster_of
from tests.support.cluster import eventually
from tests.support.command import ROOT

_SITES = ("bern", "graz", "leeds")
_PARAMS = {"model": "distilbert/distilgpt2", "task": "causal_lm", "rounds": 1, "local_steps": 1}
_PARAMS |= {"lora": {"r": 2, "target_modules": ["c_attn"]}, "batch_size": 2, "validation": 0}


def figures() -> Iterator[Figure]:
    with cluster_of([]) as cluster:
        log = cluster.folder / "audit.jsonl"
        for site in _SITES:
            own = {"audit_log": log, "state": cluster.folder}
            cluster.add_worker(site, ROOT / "examples/notes", **own)
        dataset = {"parts": [{"site": site, "path": f"{site}.jsonl"} for site in _SITES]}

        def uploads(strategy: str) -> list[float]:
            params = _PARAMS | {"strategy": strategy}
            job = cluster.client.submit(
                {"algorithm": "finetune", "dataset": dataset, "params": params}
            )
            size = 4 * job.result()["trainable_weights"]

            def ended() -> list[dict]:
                entries = map(json.loads, log.read_text().splitlines())
                found = [e for e in entries if (e["job"], e["event"]) == (job.id, "ended")]
                return found if len(found) == len(_SITES) else []

            return [e["bytes_to_coordinator"]["checkpoints"] / size for e in eventually(ended)]

        name, unit = "LoRA checkpoint", "x trainable weights"
        yield Figure(f"{name}, fedavg, all sites", sum(uploads("fedavg")), unit, at_most=5)
        lasting = uploads("diloco")
        yield Figure(f"{name}, diloco, the largest site's", max(lasting), unit, at_most=5)
        yield Figure(f"{name}, diloco, all sites", sum(lasting), unit)
