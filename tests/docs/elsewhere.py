"""The blocks that no reader of tests/docs runs, each with the test that covers it or with why not.

A block is known by its page and the start of its text.
"""

from tests.docs.pages import blocks_of

_COMPOSE = "needs Docker; tests/deploy/test_compose.py does the same"
_KUSTOMIZE = "tests/docs/test_kubernetes.py renders it"
_QUOTED = "tests/examples/test_ridge_package.py finds it in examples/ridge, and runs that"

ELSEWHERE = {
    "docs/operating.md": {"location /plait/": "tests/plait_coordinator/test_prefix.py serves it"},
    "README.md": {
        "make demo": "tests/deploy/test_install.py runs it; test_pages.py checks its output",
        "make study": "tests/examples/test_study.py runs its script",
        "docker compose up": _COMPOSE,
        'auth="Authorization': "tests/deploy/test_compose.py runs it",
    },
    "docs/architecture.md": {
        " curl, CLI": "a diagram",
        '{"v": 1': "a layout; tests/transport/test_frames.py decodes real entries",
    },
    "docs/benchmarks.md": {
        "make bench": "takes an idle machine and many minutes",
    },
    "docs/command-line.md": {
        "plait run examples/penguins": "tests/plait_cli/test_local.py runs that job so",
    },
    "docs/databases.md": {
        "visits:": "needs PostgreSQL; tests/plait_worker/test_sources.py uses such a file",
        "dataset:": "needs PostgreSQL; tests/plait_worker/test_sources.py runs such jobs",
    },
    "docs/deployment.md": {
        "pip install": "needs an environment of its own; tests/deploy/test_install.py makes one",
        "docker compose exec": _COMPOSE,
        "export PLAIT_PUBLIC_URL": "needs Docker; tests/deploy/test_hub.py does the same",
        "docker build": _COMPOSE,
    },
    "docs/federate.md": {"import torch": "tests/torch/test_long_jobs.py runs that example"},
    "docs/kubernetes.md": {
        "resources:": _KUSTOMIZE,
        "configMapGenerator:": _KUSTOMIZE,
        "kubectl apply": "needs a real Kubernetes cluster",
    },
    "docs/pytorch.md": {
        "pip install": "would change the environment; tests/torch/test_example.py runs the job",
    },
    "docs/results.md": {
        "plait <- function": "needs R; tests/plait_coordinator/test_results.py runs it",
    },
    "docs/your-own-algorithm.md": {
        "from typing": _QUOTED,
        "import numpy": _QUOTED,
        "[project.entry-points": _QUOTED,
        "pip install": "would change the environment; tests/deploy/test_compose.py installs it",
        "FROM plait": _COMPOSE,
        "services:": _COMPOSE,
    },
}


def to_follow(page, text=None):
    """The page's other blocks."""
    listed = tuple(ELSEWHERE.get(page, ()))
    return [block for block in blocks_of(page, text) if not block.text.startswith(listed)]
