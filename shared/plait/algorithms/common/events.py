"""Which of a binomial response's two values is the event."""

from typing import Any

from plait.errors import InputError
from plait.federation import DesignMatrix, Encoding, level_name
from plait.fields import listed
from plait.predict import class_names


def choose_event(design: DesignMatrix, event: Any) -> None:
    """Make `event`, if it is given, the value 1 of a response with two levels."""
    response = design.encoding.label
    assert design.label is not None
    assert response is not None
    levels = response.levels
    if event is None or levels is None:
        return
    wanted = level_name(event)
    matches = [level == event or level_name(level) == wanted for level in levels]
    if not any(matches):
        hint = "; in YAML, put yes and no in quotes" * isinstance(event, bool)
        raise InputError(
            f"`event` is {wanted!r}, but the response {response.name!r} has the levels "
            f"{listed(response.level_names())}{hint}"
        )
    if matches[0]:
        flipped = response.model_copy(update={"levels": levels[::-1]})
        design.encoding = design.encoding.model_copy(update={"label": flipped})
        design.label = 1 - design.label


def event_of(encoding: Encoding) -> Any:
    """The value of a binomial response whose probability is modelled."""
    assert encoding.label is not None
    if encoding.label.levels:
        return class_names(encoding.label.levels)[1]
    return True if encoding.type_of(encoding.label) == "boolean" else 1
