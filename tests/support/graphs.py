"""Graphs whose structure is known, and reading an embedding back."""

import io

import numpy as np


def communities(nodes, groups, edges):
    """Lines sorted by source. Node n is in group n mod `groups`; a fifth of edges go to hubs."""
    rng = np.random.default_rng(0)
    sources = np.sort(np.arange(edges) % nodes)
    targets = groups * rng.integers(nodes // groups, size=edges) + sources % groups
    targets = np.where(rng.random(edges) < 0.2, rng.integers(2, size=edges), targets)
    return [f"{source} {target}\n" for source, target in zip(sources, targets, strict=True)]


def vectors_of(artifacts):
    ids = artifacts["ids.txt"].decode().split("\n")[:-1]
    return ids, np.load(io.BytesIO(artifacts["embeddings.npy"]))
