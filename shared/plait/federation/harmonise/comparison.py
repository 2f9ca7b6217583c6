"""Sets the sites side by side, and finds where they seem to keep the same thing differently."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from difflib import SequenceMatcher
from itertools import permutations
from typing import Any

from plait.federation.harmonise.profiles import Profile, own_profiles
from plait.federation.pooling.gate import Gate
from plait.federation.schema.columns import Columns
from plait.readers.names import fold

MAX_COLUMNS = 300
_MIN_LIKENESS = 0.6
_MIN_UNIT_RATIO = 1.7

BySite = Mapping[str, Profile]
Mismatch = dict[str, Any]


def compare_sites(gate: Gate, columns: Columns) -> dict[str, Any] | None:
    """Collective. None unless several files hold rows of one table that is not sparse."""
    parts = columns.summaries
    places = {part["where"]: part["site"] for part in parts if part["rows"]}
    if len(places) < 2 or columns.is_sparse:
        return None
    gate.is_pooled = False
    names = columns.stored_names[:MAX_COLUMNS]
    columns.schema()
    own = own_profiles(gate, columns, names) if parts[gate.rank]["rows"] else {}
    told = gate.reveal("each column's common levels, or its rough size", own)
    files = Counter(places.values())
    labels = {where: site if files[site] == 1 else where for where, site in places.items()}
    table: dict[str, dict[str, Profile]] = {name: {} for name in names}
    for part, profiles in zip(parts, told, strict=True):
        for name, profile in profiles.items():
            label = labels[part["where"]]
            table[name][label] = _joined(table[name].get(label), profile)
    sites = list(labels.values())
    return {
        "sites": sites,
        "columns": [{"name": n, "sites": [table[n].get(site) for site in sites]} for n in names],
        "left_out": len(columns.stored_names) - len(names),
        "mismatches": list(find_mismatches(sites, table)),
    }


def find_mismatches(sites: Sequence[str], table: Mapping[str, BySite]) -> Iterator[Mismatch]:
    """`table` has each column's profiles, at the sites that hold it."""
    yield from _lacking(sites, table)
    for name, by_site in table.items():
        for site, profile in by_site.items():
            if "problem" in profile:
                yield _mismatch("problem", name, [site], profile["problem"])
        yield from _levels(name, by_site)
        yield from _units(name, by_site)


def _joined(first: Profile | None, second: Profile) -> Profile:
    """The profile of a part, from those of two of its shares."""
    if first is None:
        return second
    joined: Profile = {**second, **first}
    if "levels" in first and "levels" in second:
        joined["levels"] = list(dict.fromkeys(first["levels"] + second["levels"]))
    return joined


def _mismatch(kind: str, column: str, sites: list[str], message: str) -> Mismatch:
    return {"kind": kind, "column": column, "sites": sites, "message": message}


def _lacking(sites: Sequence[str], table: Mapping[str, BySite]) -> Iterator[Mismatch]:
    """Columns that most sites have come first, and one that is taken as a match is not listed."""
    partial = sorted((n for n in table if len(table[n]) < len(sites)), key=lambda n: -len(table[n]))
    matches: dict[tuple[str, str], str] = {}
    taken: set[str] = set()
    for by_name in (True, False):
        for at, name in enumerate(partial):
            for site in () if name in taken else (s for s in sites if s not in table[name]):
                matched = {wanted for wanted, _ in matches}
                others = [
                    other
                    for other in partial[at + 1 :]
                    if site in table[other] and not table[other].keys() & table[name].keys()
                    if other not in matched and not (other in taken and not by_name)
                ]
                match = (_by_name if by_name else _by_values)(name, site, others, table)
                if match and (name, site) not in matches:
                    matches |= {(name, holder): match for holder in table[match]}
                    taken.add(match)
    for name in (name for name in partial if name not in taken):
        lacking = [site for site in sites if site not in table[name]]
        for site in lacking:
            if match := matches.get((name, site)):
                message = f"{site} lacks {name!r}, but has {match!r}; if that is the same, add "
                message += f"`rename: {{{match}: {name}}}` to its part"
                yield _mismatch("lacking", name, [site], message) | {"match": match}
        if unmatched := [site for site in lacking if (name, site) not in matches]:
            message = f"{name!r} is lacking at {', '.join(unmatched)}"
            yield _mismatch("lacking", name, unmatched, message) | {"match": None}


def _by_name(name: str, site: str, others: list[str], table: Mapping[str, BySite]) -> str | None:
    def likeness(other: str) -> float:
        shorter, longer = sorted((fold(name)[:100], fold(other)[:100]), key=len)
        is_within = len(shorter) >= 3 and shorter in longer
        ratio = max(SequenceMatcher(None, shorter, longer).ratio(), _MIN_LIKENESS * is_within)
        return (
            ratio if ratio < _MIN_LIKENESS else ratio + _is_alike(table[other][site], table[name])
        )

    best = max(others, key=likeness, default=None)
    return best if best and likeness(best) >= _MIN_LIKENESS else None


def _by_values(name: str, site: str, others: list[str], table: Mapping[str, BySite]) -> str | None:
    alike = [other for other in others if _is_alike(table[other][site], table[name])]
    return alike[0] if len(alike) == 1 else None


def _is_alike(profile: Profile, others: BySite) -> bool:
    """Whether a column has the levels, or the size and spread, that another has at some site."""
    if profile.get("levels"):
        return any(profile["levels"] == other.get("levels") for other in others.values())
    return "typical" in profile and any(
        abs(profile["typical"] - other["typical"]) <= max(profile["spread"], other["spread"])
        and other["spread"] / 2 <= profile["spread"] <= 2 * other["spread"]
        for other in others.values()
        if "typical" in other
    )


def _levels(name: str, by_site: BySite) -> Iterator[Mismatch]:
    shown = {site: profile for site, profile in by_site.items() if profile.get("levels")}
    sites_by_levels = defaultdict(list)
    for site, profile in shown.items():
        sites_by_levels[frozenset(profile["levels"])].append(site)

    def differ(one: Profile, other: Profile) -> bool:
        ours, theirs = set(one["levels"]), set(other["levels"])
        if ours.isdisjoint(theirs):
            return len(ours) + len(theirs) > 2  # A single level at each may just name the site.
        # A withheld level may be the one that seems absent, and counts need not all occur.
        is_absent = bool(ours - theirs) and "withheld" not in other
        return is_absent and (one["type"] != "number" or bool(theirs - ours))

    if any(differ(*pair) for pair in permutations(shown.values(), 2)):
        groups = sorted(sites_by_levels.values(), key=len)
        listed = (f"{', '.join(shown[g[0]]['levels'])} at {', '.join(g)}" for g in groups)
        message = f"the levels of {name!r} differ: {'; '.join(listed)}"
        yield _mismatch("levels", name, [site for group in groups[:-1] for site in group], message)


def _units(name: str, by_site: BySite) -> Iterator[Mismatch]:
    """A site stands out if its values are a multiple of the middle site's, and lie apart."""
    scaled = {site: profile for site, profile in by_site.items() if profile.get("typical")}
    ranked = sorted(scaled.values(), key=lambda profile: profile["typical"])
    for site, profile in scaled.items():
        usual = ranked[(len(ranked) - 1) // 2]
        ratio = profile["typical"] / usual["typical"]
        gap = abs(profile["typical"] - usual["typical"])
        is_apart = gap > 2 * min(profile["spread"], usual["spread"])
        if ratio > 0 and max(ratio, 1 / ratio) >= _MIN_UNIT_RATIO and is_apart:
            message = (
                f"{name!r} may have another unit at {site}: its values are around "
                f"{profile['typical']:g} there, and around {usual['typical']:g} elsewhere"
            )
            yield _mismatch("unit", name, [site], message)
