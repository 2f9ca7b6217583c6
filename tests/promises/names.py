"""What users type: the commands with their flags, and the client's methods with their arguments."""

import inspect
from enum import EnumType

import typer

from plait.api.client import Client
from plait.api.handle import JobHandle
from plait_cli.app import app


def _entry(required, optional, in_order):
    """`in_order` are those that may be given by position."""
    return {"required": required, "optional": optional, "in_order": in_order}


def _spellings(parameter):
    kind = parameter.type_descriptor.annotation
    choices = kind if isinstance(kind, EnumType) else ()
    return [*parameter.opts, *(f"{parameter.opts[0]}={choice}" for choice in choices)]


def _commands(command, words):
    yield (
        words,
        _entry(
            [each.opts[0] for each in command.params if each.required],
            [name for each in command.params if not each.required for name in _spellings(each)],
            [each.opts[0] for each in command.params if not each.opts[0].startswith("-")],
        ),
    )
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from _commands(subcommand, f"{words} {name}")


def _methods(owner):
    for name, method in inspect.getmembers(owner, inspect.isfunction):
        if not name.startswith("_") or (owner, name) == (Client, "__init__"):
            _, *taken = inspect.signature(method).parameters.values()
            yield (
                f"{owner.__name__}.{name}",
                _entry(
                    [each.name for each in taken if each.default is each.empty],
                    [each.name for each in taken if each.default is not each.empty],
                    [each.name for each in taken if each.kind is not each.KEYWORD_ONLY],
                ),
            )


def names():
    commands = _commands(typer.main.get_command(app), "plait")
    return dict([*commands, *_methods(Client), *_methods(JobHandle)])
