"""Whether a job's sums are secure, and whether the policies then judge pooled counts.

As they join, the ranks tell each other about their policies and parts. Every rank draws the same
conclusion from that. Nothing here communicates.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from hashlib import sha256
from typing import Any

from plait.errors import InputError
from plait.policy import OPEN, Policy
from plait.readers import FileSource, Source
from plait.readers.database import DatabaseSource
from plait.spec.part import Sums

Members = Sequence[tuple[str, Mapping[str, Any]]]
"""Each rank's site, and what `about` gave there."""

_LIMITS = {"min_rows", "min_level_count", "min_sites", "max_levels", "row_level", "unit"}


def about(policy: Policy, source: Source | None) -> dict[str, Any]:
    """What a rank tells the others before any work."""
    names = source.file_names() if source else []
    part = source.part if isinstance(source, FileSource | DatabaseSource) else None
    return {
        "is_open": policy == OPEN,
        "allows_pooling": policy.counts == "pooled" or policy == OPEN,
        "require_secure": policy.require_secure,
        "limits": policy.model_dump(include=_LIMITS),
        "part": part and part.model_dump(mode="json"),
        "files": [sha256(ascii(name).encode()).digest()[:8] for name in names],
    }


@dataclass(frozen=True)
class Protection:
    """How a job's sums travel.

    `is_enforced` puts the whole group in secure mode. Without it, an algorithm that uses
    `task.group` still works, and its sums count as plain. `limits` are the sites' strictest.
    """

    asked: Sums = "plain"
    is_masked: bool = False
    is_enforced: bool = False
    is_pooled: bool = False
    limits: Policy = OPEN

    def accept_plain(self, site: str, policy: Policy, reason: str) -> None:
        """Raise unless the job and this site can do without secure sums."""
        policy.check_plain_sums(site, reason)
        if self.asked == "secure":
            raise InputError(f"`sums` is `secure`, but {reason}")


def choose_protection(
    asked: Sums,
    members: Members,
    rank: int,
    policy: Policy,
    obstacle: str | None,
    is_declared: bool,
) -> Protection:
    """`obstacle` says why the algorithm cannot use secure sums. `is_declared` if it says it can."""
    sites, told = [site for site, _ in members], [each for _, each in members]
    plain = Protection(asked)
    if asked == "plain":
        plain.accept_plain(sites[rank], policy, "the job has `sums: plain`")
        return plain
    if asked == "auto" and all(each["is_open"] for each in told):
        return plain
    limits = _strictest([each["limits"] for each in told])
    if not obstacle and len(set(sites)) < limits.min_sites:
        obstacle = f"the job has fewer than {limits.min_sites} sites"
    if obstacle:
        plain.accept_plain(sites[rank], policy, obstacle)
        return plain
    is_enforced = is_declared or asked == "secure" or any(each["require_secure"] for each in told)
    is_pooled = is_enforced and all(each["allows_pooling"] for each in told)
    return Protection(asked, True, is_enforced, is_pooled and _counts_add_up(members), limits)


def _strictest(limits: Sequence[Mapping[str, Any]]) -> Policy:
    def given(rule: str) -> Iterable[Any]:
        return (each[rule] for each in limits if each[rule] is not None)

    return Policy(
        **{rule: max(given(rule)) for rule in ("min_rows", "min_level_count", "min_sites")},
        max_levels=min(given("max_levels"), default=None),
        row_level=all(given("row_level")),
        unit=min(given("unit"), default=None),
    )


def _counts_add_up(members: Members) -> bool:
    """False if a row or a person may be in two parts of a site, and so be counted twice."""
    by_site: dict[str, list[Mapping[str, Any]]] = defaultdict(list)
    for site, told in members:
        by_site[site].append(told)
    for parts in by_site.values():
        has_people = len(parts) > 1 and any(told["limits"]["unit"] for told in parts)
        if has_people or parts_overlap(parts) or _has_query_among_parts(parts):
            return False
    return True


def _has_query_among_parts(parts: Sequence[Mapping[str, Any]]) -> bool:
    """A source's name does not show which rows it gives, so another part may have them too."""
    places = {(part["path"], part["source"]) for told in parts if (part := told["part"])}
    return len(places) > 1 and any(source for _, source in places)


def parts_overlap(parts: Sequence[Mapping[str, Any]]) -> bool:
    """Whether two of a site's ranks read one file or source, other than as shares of one part.

    Two sheets or tables of one file count, since one has several spellings, and may have views.
    """
    readers: dict[bytes, list[Mapping[str, Any]]] = defaultdict(list)
    for told in parts:
        for file in told["files"]:
            readers[file].append(told["part"])
    for first, *others in readers.values():
        shares = {first["share"], *(other["share"] for other in others)}
        if len(shares) <= len(others) or any(o != {**first, "share": o["share"]} for o in others):
            return True
    return False
