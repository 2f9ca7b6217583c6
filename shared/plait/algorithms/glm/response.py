"""The response of a model: the checks on its values, and which of them is the event."""

from plait import Task
from plait.algorithms.common.events import choose_event
from plait.algorithms.common.reporting import refuse_rows
from plait.algorithms.glm.families import FAMILIES
from plait.algorithms.glm.params import GlmParams
from plait.errors import InputError
from plait.federation import DesignMatrix


def prepare_response(task: Task, params: GlmParams, design: DesignMatrix) -> None:
    """Refuse a response that the family cannot take, and make the chosen `event` the value 1."""
    family, response = FAMILIES[params.family], design.encoding.label
    assert design.label is not None
    assert response is not None
    levels = response.levels
    if levels is not None and not (params.is_binomial and len(levels) == 2):
        raise InputError(
            f"the response {response.name!r} is a factor with {len(levels)} level(s); "
            "only the binomial family takes a factor, and it needs exactly two"
            + f"; for one level against the rest, write I({response.source} == ...) with no `event`"
            * (params.is_binomial and len(levels) > 2)
        )
    must = f"the {params.family} response {response.name!r} must be {family.support}"
    if params.is_binomial:
        # The hint is the same for any data, so it gives no cell away.
        must += f"; write the event as a condition: I({response.source} == 2) if its code is 2"
    refuse_rows(task, design, ~family.allows(design.label), must)
    choose_event(design, params.event)
