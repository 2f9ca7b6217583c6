"""The Python names that a release freezes, and what counts as breaking one.

`python -m tests.promises.exports` rewrites exports.txt for a release, and needs PyTorch. A line of
that file is a name, a call with its arguments, or an error with the class that catches it.
"""

import ast
import dataclasses
import inspect
import re
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name

from plait.task import load_algorithms

STORED = Path(__file__).with_name("exports.txt")
TORCH = "plait.torch"
MODULES = [
    "plait",
    "plait.api.errors",
    "plait.arrays",
    "plait.compiled",
    "plait.csv_output",
    "plait.errors",
    "plait.federation",
    "plait.fields",
    "plait.figures",
    "plait.formula",
    "plait.parameters",
    "plait.policy",
    "plait.predict",
    "plait.tail",
    "plait.testing",
]
# What the exports hand out. Their members are frozen, and the module that holds them is not.
HANDED_OUT = [
    "plait.api.handle:JobHandle",
    "plait.federation.schema.columns:Columns",
    "plait.federation.design.build:RowCounts",
    "plait.federation.design.encoding:Coded",
    "plait.readers.edges:Edges",
    "plait.spec.maps:FederationMap",
    "plait.spec.maps:Piece",
    "plait.task:Algorithm",
]
_OF_TORCH = (TORCH, "ModelFile", "Strategy", "ThresholdState")
MADE_BY_USERS = {
    "ModelFile",
    "Strategy",
    "Client",
    "ParameterMatrix",
    "Policy",
    "Tail",
    "ThresholdEncoder",
    "ThresholdState",
}
# Members without an underscore that only Plait's other modules are meant to use.
INTERNAL = {
    "Algorithm": "discloses function parse predict schema secure summary",
    "Coded": "encode expression lumps",
    "Columns": "batches date_warnings frame holders holds holds_dates keys people readings sparse",
    "FederatedTable": "gate",
    "Encoding": "build offsets sparse_columns sparse_fill terms types widths",
    "FederationMap": "along intervals is_split of split",
    "Group": "channels check_plain_send deal enter_secure_mode gather_data has_keys meet members "
    "note_reveal on_plain_send revealed secure_any secure_sum shared_key",
    "PartitionKey": "span to_json",
    "Piece": "interval length with_interval",
    "Policy": "allows_column check_columns check_files check_renaming check_row_level "
    "check_plain_sums refuse_singling_out refuse_without_unit",
    "Result": "records",
    "Update": "data dense form from_form sum width",
}


def _arguments(function, skipped=0):
    """Without annotations, and with `...` for a default that is no literal."""
    parameters = []
    for parameter in list(inspect.signature(function).parameters.values())[skipped:]:
        default = parameter.default
        if not (
            default is parameter.empty or isinstance(default, int | float | str | tuple | None)
        ):
            default = ...
        parameters.append(parameter.replace(annotation=parameter.empty, default=default))
    return str(inspect.Signature(parameters)).replace("=Ellipsis", "=...")


def _attributes(owner):
    """What a class declares, and what its own constructor sets."""
    yield from inspect.get_annotations(owner)
    if "__init__" in vars(owner) and not dataclasses.is_dataclass(owner):
        for node in ast.walk(ast.parse(inspect.getsource(owner))):
            is_set = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
            if is_set and ast.unparse(node.value) == "self":
                yield node.attr


def members(exported):
    """A line for each public member of a class, inherited ones too."""
    internal = [*INTERNAL.get(exported.__name__, "").split(), "model_config"]
    found = {}
    for owner in reversed(exported.__mro__):
        if owner.__module__.partition(".")[0] == exported.__module__.partition(".")[0]:
            found |= dict.fromkeys([*_attributes(owner), *vars(owner)], "")
    for name in found:
        if name.startswith("_") or name in internal:
            continue
        member = getattr(exported, name, None)
        is_unbound = inspect.isfunction(inspect.getattr_static(exported, name, None))
        call = (
            _arguments(member, int(is_unbound))
            if inspect.isroutine(member) and callable(member)
            else ""
        )
        yield f"{exported.__name__}.{name}{call}"


def exports_of(module_name):
    module = import_module(module_name)
    own = (n for n, value in vars(module).items() if inspect.getmodule(value) is module)
    for name in getattr(module, "__all__", None) or [n for n in own if not n.startswith("_")]:
        value, line = getattr(module, name), f"{module_name}.{name}"
        is_called = inspect.isfunction(value) or name in MADE_BY_USERS
        yield line + (_arguments(value) if is_called else "")
        if inspect.isclass(value):
            yield from members(value)
            if issubclass(value, Exception):
                yield from (f"{line} is {base.__name__}" for base in value.__mro__[1:-3])


def exports():
    """All that is frozen but PyTorch's, with the built-in algorithms' params as their arguments."""
    lines = {line for module in MODULES for line in exports_of(module)}
    lines |= {line for name in HANDED_OUT for line in members(resolve_name(name))}
    options = resolve_name("plait.federation.design.request:MatrixOptions")
    lines.add(f"FederatedTable.matrix.options{_arguments(options)}")
    built_in = (found for found in load_algorithms().values() if found.builtin)
    return lines | {f"params.{found.name}{_arguments(found.params)}" for found in built_in}


def stored(with_torch):
    """The stored lines of PyTorch's module, or all the others."""
    lines = STORED.read_text().splitlines()
    return [line for line in lines if line.startswith(_OF_TORCH) == with_torch]


def _parameters(call):
    """The positional names in order, and each name's default as text, or None."""
    given = ast.parse(f"def f{call}: ...").body[0].args
    positional = [*given.posonlyargs, *given.args]
    defaults = [None] * (len(positional) - len(given.defaults)) + given.defaults + given.kw_defaults
    named = zip([*positional, *given.kwonlyargs], defaults, strict=True)
    found = {parameter.arg: default and ast.unparse(default) for parameter, default in named}
    found |= {star: "" for star, rest in (("*", given.vararg), ("**", given.kwarg)) if rest}
    return [parameter.arg for parameter in positional], found


def _takes_the_same_calls(old, new):
    (old_order, before), (new_order, after) = _parameters(old), _parameters(new)
    return (
        new_order[: len(old_order)] == old_order
        and all(name in after and was in (None, after[name]) for name, was in before.items())
        and all(name in before or default is not None for name, default in after.items())
    )


def breaks(old, new):
    """The lines of `old` on which a program could rely, and which `new` does not honour."""

    def split(line):
        return re.fullmatch(r"([^(]*)(.*)", line).groups()

    def is_honoured(name, call):
        if not call:
            return name in calls
        return bool(calls.get(name)) and _takes_the_same_calls(call, calls[name])

    calls = dict(map(split, new))
    return [line for line in old if not is_honoured(*split(line))]


if __name__ == "__main__":
    STORED.write_text("\n".join(sorted(exports() | {*exports_of(TORCH)})) + "\n")
