"""The params `folds` and `search`, and the candidates that they stand for."""

from itertools import product
from math import prod
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, ValidationError, model_validator

from plait.fields import Params, listed

_MAX_CANDIDATES = 256
_DEFAULT_FOLDS = 5


class SearchParams(Params):
    """A subclass lists in `SEARCHABLE` the params that leave the rows and the label as they are."""

    SEARCHABLE: ClassVar[tuple[str, ...]] = ()

    folds: Annotated[int, Field(ge=2, le=100)] | Literal["site"] | None = Field(
        None, description="Cross-validate in so many folds, or hold out one `site` at a time."
    )
    search: dict[str, Annotated[list[Any], Field(min_length=1)]] | None = Field(
        None, description="Values to try for some params, in 5 folds unless `folds` is given."
    )

    @model_validator(mode="after")
    def _candidates_are_valid(self) -> Self:
        if not self.search:
            return self
        for name in self.search.keys() - self.SEARCHABLE:
            raise ValueError(f"`search` cannot vary {name!r}, only {', '.join(self.SEARCHABLE)}")
        if prod(map(len, self.search.values())) > _MAX_CANDIDATES:
            raise ValueError(f"`search` gives more than {_MAX_CANDIDATES} combinations")
        try:
            self.candidates()
        except ValidationError as error:
            faults = [": ".join([*map(str, f["loc"]), f["msg"]]) for f in error.errors()]
            raise ValueError(f"a value in `search` is not valid: {listed(faults)}") from None
        return self

    @property
    def chosen_folds(self) -> int | Literal["site"] | None:
        return self.folds or (_DEFAULT_FOLDS if self.search else None)

    def candidates(self) -> list[Self]:
        """The params for each combination in `search`. The last name in the alphabet varies first.

        That order does not depend on how the job was written, stored or sent.
        """
        if not self.search:
            return [self]
        given = self.model_dump(exclude_unset=True, exclude={"search"})
        names = sorted(self.search)
        return [
            self.model_validate(given | dict(zip(names, values, strict=True)))
            for values in product(*(self.search[name] for name in names))
        ]
