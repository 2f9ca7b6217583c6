"""The scores of `folds` and `search`, as tables."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from plait_cli.terminal import number, table

ALGORITHMS = ("glm", "linear", "trees")
_DIGITS = 4


def scores(candidates: Sequence[Mapping[str, Any]], best: Mapping[str, Any]) -> Iterator[str]:
    """The candidates' means if there are several, and then the best one's folds."""
    chosen = next(each for each in candidates if each["params"] == best)
    names = list(chosen["mean"])

    def cells(found: Mapping[str, Any]) -> list[str]:
        return [number(found[name], _DIGITS) for name in names]

    if len(candidates) > 1:
        rows = [
            [*each["params"].values(), *cells(each["mean"]), "best" * (each is chosen)]
            for each in candidates
        ]
        layout = "<" * len(best) + ">" * len(names) + "<"
        yield f"Mean scores of the candidates\n{table([[*best, *names, ''], *rows], layout)}"
    rows = [[str(fold["fold"]), fold["n"], *cells(fold)] for fold in chosen["folds"]]
    rows += [[name, "", *cells(chosen[name])] for name in ("mean", "std")]
    title = "Cross-validation" + " of the best" * (len(candidates) > 1)
    yield f"{title}\n{table([['fold', 'n', *names], *rows], '<' + '>' * (len(names) + 1))}"
