"""A site's rules on what may be read there and what may leave.

A policy is a plain value. The worker loads it, and an operation calls the check for whatever it is
about to disclose. A refusal leaves the site too, so it gives the rule's limit and never the count
that fell short of it.
"""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Literal, NoReturn

import yaml
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from plait.errors import InputError, PolicyError

__all__ = ["GUARDED", "OPEN", "Policy", "load_policy"]

_ONLY_BY_NAME = ("finetune",)


class Policy(BaseModel):
    """The rules of one site. The defaults are those of `guarded`, apart from `counts`."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    algorithms: Literal["builtin", "all"] | tuple[str, ...] = "builtin"
    files: tuple[str, ...] | None = None
    columns: tuple[str, ...] | None = None
    min_rows: int = Field(default=10, ge=0)
    min_level_count: int = Field(default=3, ge=0)
    max_parameters_per_row: float | None = Field(default=1 / 3, gt=0)
    max_levels: int | None = Field(default=50, ge=1)
    row_level: bool = False
    counts: Literal["pooled", "per_site"] = "per_site"
    unit: str | None = Field(default=None, min_length=1)
    identifiers: tuple[str, ...] = ()
    require_secure: bool = False
    min_sites: int = Field(default=3, ge=3)
    partners: dict[str, str] | None = Field(default=None, min_length=1)
    analysts: tuple[str, ...] | None = None
    approval: bool = False
    min_difference: int = Field(default=0, ge=0)

    @field_validator("partners")
    @classmethod
    def _check_keys(cls, partners: dict[str, str] | None) -> dict[str, str] | None:
        if partners is None:
            return None
        from plait.secure import format_public_key, parse_public_key  # This imports NumPy.

        sites_by_key: dict[str, str] = {}
        for site, text in partners.items():
            try:
                key = format_public_key(parse_public_key(text))
            except InputError as error:
                raise ValueError(f"site {site!r}: {error}") from None
            if key in sites_by_key:  # One party could then count as two of `min_sites`.
                raise ValueError(f"sites {sites_by_key[key]!r} and {site!r} have the same key")
            sites_by_key[key] = site
        return {site: key for key, site in sites_by_key.items()}

    @property
    def name(self) -> str:
        """`open`, `guarded` or `strict` if the rules are exactly those, and otherwise `custom`."""
        rules = self.model_copy(update={"partners": None})
        if self.partners is not None:
            return "strict" if rules == _STRICT else "custom"
        return {OPEN: "open", GUARDED: "guarded"}.get(rules, "custom")

    def allows_column(self, name: str) -> bool:
        """Whether a job may use a column's values. Letter case does not count, as between sites."""
        is_listed = self.columns is None or name.casefold() in map(str.casefold, self.columns)
        return is_listed and not self.is_identifier(name)

    def is_identifier(self, name: str) -> bool:
        """Whether a column only serves to group or match rows. The `unit` is such a column."""
        return name.casefold() in map(str.casefold, filter(None, (self.unit, *self.identifiers)))

    def allows_rows(self, rows: int) -> bool:
        """Whether figures over this many rows may leave."""
        return rows == 0 or rows >= self.min_rows

    def allows_count(self, count: int) -> bool:
        """Whether a level that occurs this often may be named and counted."""
        return count == 0 or count >= self.min_level_count

    def allows_levels(self, levels: int) -> bool:
        """Whether a column with this many levels may have them listed. More may name people."""
        return self.max_levels is None or levels <= self.max_levels

    def check_algorithm(self, site: str, name: str, *, builtin: bool) -> None:
        """Refuse an algorithm that the site does not run."""
        if self.algorithms == "builtin":
            if not builtin:
                refuse(site, "algorithms", f"{name!r} is not a built-in algorithm")
            if name in _ONLY_BY_NAME:
                reason = f"a model can memorise its data, so the site must list {name!r} by name"
                refuse(site, "algorithms", reason)
        elif self.algorithms != "all" and name not in self.algorithms:
            refuse(site, "algorithms", f"{name!r} is not among the allowed algorithms")

    def check_analyst(self, site: str, name: str) -> None:
        """Refuse a job from a token that the site has not named."""
        if self.analysts is not None and name not in self.analysts:
            refuse(site, "analysts", f"{name!r} is not among those who may submit jobs")

    def check_approval(self, site: str, decision: bool | None) -> None:
        """Refuse a job that needs approval, unless the site's `decision` on it is yes."""
        if self.approval and not decision:
            what = "has not approved" if decision is None else "has rejected"
            refuse(site, "approval", f"the site {what} this job")

    def allows_file(self, path: str) -> bool:
        """Whether a file, or a database's `source:NAME`, may be read."""
        return self.files is None or any(_covers(pattern, path) for pattern in self.files)

    def check_files(self, site: str, paths: Iterable[str]) -> None:
        """Refuse a file, given relative to the data folder, that no allowed pattern covers."""
        for path in paths:
            if not self.allows_file(path):
                refuse(site, "files", f"{path!r} is not among the allowed files")

    def check_columns(self, site: str, names: Iterable[str]) -> None:
        """Refuse a column that may not be read."""
        if self.columns is None and not self._has_identifiers:
            return
        for name in names:
            if self.is_identifier(name):
                reason = f"{name!r} identifies people, so it can only group or match rows"
                refuse(site, "identifiers", reason)
            if not self.allows_column(name):
                refuse(site, "columns", f"{name!r} is not among the allowed columns")

    def check_renaming(self, site: str) -> None:
        """Refuse a job's own names for columns, which could give any column an allowed name."""
        if self.columns is not None:
            refuse(site, "columns", "only some columns are allowed, so a job cannot set `names`")
        if self._has_identifiers:
            refuse(site, "identifiers", "some columns identify people, so a job cannot set `names`")

    def refuse_without_unit(self, site: str, where: str) -> NoReturn:
        """Refuse a part in which people cannot be counted."""
        refuse(site, "unit", f"{where} has no column {self.unit!r}, by which people are counted")

    def check_rows(self, site: str, rows: int, *, pooled: bool = False) -> None:
        """Refuse too few rows in use. An empty part discloses nothing, and passes."""
        if not self.allows_rows(rows):
            holder = "all parts together have" if pooled else "a part has"
            refuse(site, "min_rows", f"{holder} fewer than {self.min_rows} {self._rows} in use")

    def check_levels(
        self, site: str, column: str, counts: Iterable[int], *, pooled: bool = False
    ) -> None:
        """Refuse a column with a rare level. Call it before any level's name leaves."""
        if not all(map(self.allows_count, counts)):
            way_out = f"lump({column}, min=N) merges the levels that have fewer than N rows"
            if ":" in column:
                way_out = "leave the interaction out, or merge its factors' levels with lump()"
            reason = f"a level of {column!r} has {self._too_few(pooled)}; {way_out}"
            refuse(site, "min_level_count", reason)

    def refuse_singling_out(self, site: str, what: str, *, pooled: bool = False) -> NoReturn:
        """Refuse `what`, which is no level but sets as few rows apart as a rare one would."""
        reason = f"{what} singles out {self._too_few(pooled)}; leave it out, or make it coarser"
        refuse(site, "min_level_count", reason)

    def check_parameters(
        self, site: str, parameters: int, rows: int, *, pooled: bool = False
    ) -> None:
        """Refuse a model so large that its sums would give away the rows."""
        limit = self.max_parameters_per_row
        if limit is not None and rows > 0 and parameters / rows > limit:
            each = (
                f"each {'person' if self.unit else 'row'} of {'all parts' if pooled else 'a part'}"
            )
            reason = f"{parameters} parameters are more than {limit:.3g} for {each}"
            refuse(site, "max_parameters_per_row", f"{reason}; use fewer terms, or lump() levels")

    def check_plain_sums(self, site: str, reason: str) -> None:
        """Refuse a job whose sums cannot be secure, for this `reason`."""
        if self.require_secure:
            refuse(site, "require_secure", f"sums must be secure, but {reason}")

    def check_row_level(self, site: str, what: str) -> None:
        """Refuse `what`, which shows values of single rows, unless those may leave."""
        if not self.row_level:
            refuse(site, "row_level", f"{what} would disclose values of single rows")

    @property
    def _has_identifiers(self) -> bool:
        return bool(self.unit or self.identifiers)

    @property
    def _rows(self) -> str:
        return "people" if self.unit else "rows"

    def _too_few(self, pooled: bool) -> str:
        place = "all parts together" if pooled else "a part"
        return f"fewer than {self.min_level_count} {self._rows} in {place}"


GUARDED = Policy(counts="pooled")
OPEN = Policy(
    algorithms="all",
    min_rows=0,
    min_level_count=0,
    max_parameters_per_row=None,
    max_levels=None,
    row_level=True,
)
_STRICT = Policy(counts="pooled", require_secure=True, min_difference=10)
_NAMED = {"open": OPEN, "guarded": GUARDED}
# A site that wrote its rules over `guarded` for its own counts has not agreed to pooled ones.
_BASES = {"open": OPEN, "guarded": Policy(), "strict": _STRICT}
_STRICT_NEEDS = (
    "`strict` needs a policy file with `base: strict` and `partners`, which maps the name of each "
    "site that a job may include to the public key that `plait key` printed there"
)


def load_policy(name: str | Path) -> Policy:
    """`open`, `guarded`, or a YAML file of rules over its `base`, which is `guarded` by default."""
    if isinstance(name, str) and name in _NAMED:
        return _NAMED[name]
    if name == "strict" and not Path(name).is_file():
        raise InputError(_STRICT_NEEDS)
    try:
        rules = yaml.safe_load(Path(name).read_bytes())
    except OSError as error:
        raise InputError(
            f"policy {str(name)!r} is not 'open', 'guarded' or a readable file: {error.strerror}"
        ) from None
    except yaml.YAMLError as error:
        raise InputError(f"policy file {name} is not valid YAML: {error}") from None
    if not isinstance(rules, dict):
        raise InputError(f"policy file {name} must hold a mapping of rules, such as `min_rows: 20`")
    base = str(rules.pop("base", "guarded"))
    if base not in _BASES:
        raise InputError(f"policy file {name}: `base` must be 'open', 'guarded' or 'strict'")
    if unknown := [rule for rule in rules if rule not in Policy.model_fields]:
        known = ", ".join(Policy.model_fields)
        raise InputError(f"policy file {name}: unknown rule {unknown[0]!r}; known: base, {known}")
    if base == "strict" and not rules.get("partners"):
        raise InputError(f"policy file {name}: {_STRICT_NEEDS}")
    # An allow-list whose entries were all deleted would otherwise allow everything.
    lists = ("files", "columns", "partners", "analysts")
    if blank := [rule for rule in lists if rules.get(rule, []) is None]:
        raise InputError(f"policy file {name}: `{blank[0]}` has no value; list some, or drop it")
    try:
        return Policy.model_validate(_BASES[base].model_dump() | rules)
    except ValidationError as error:
        faults = "; ".join(f"{fault['loc'][0]}: {fault['msg']}" for fault in error.errors())
        raise InputError(f"policy file {name}: {faults}") from None


def _covers(pattern: str, path: str) -> bool:
    """Whether a pattern matches the file or a folder above it. A `*` stops at a slash."""
    wanted, steps = PurePosixPath(pattern).parts, PurePosixPath(path).parts
    return len(wanted) <= len(steps) and all(map(fnmatchcase, steps, wanted))


def refuse(site: str, rule: str, reason: str) -> NoReturn:
    """Raise the error with which a site refuses under one of its rules."""
    raise PolicyError(f"site {site!r} refuses under its policy rule `{rule}`: {reason}")
