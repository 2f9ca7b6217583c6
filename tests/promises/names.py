"""What users type: each command with its arguments, its flags and their choices."""

from enum import EnumType

import typer

from plait_cli.app import app


def _spellings(parameter):
    kind = parameter.type_descriptor.annotation
    choices = kind if isinstance(kind, EnumType) else ()
    return [*parameter.opts, *(f"{parameter.opts[0]}={choice}" for choice in choices)]


def _commands(command, words):
    taken = command.params
    entry = {
        "required": [each.opts[0] for each in taken if each.required],
        "optional": [name for each in taken if not each.required for name in _spellings(each)],
        "in_order": [each.opts[0] for each in taken if not each.opts[0].startswith("-")],
    }
    yield words, entry
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from _commands(subcommand, f"{words} {name}")


def names():
    return dict(_commands(typer.main.get_command(app), "plait"))
