"""What the coordinator says of a finished embedding."""

from pydantic import BaseModel


class Vector(BaseModel):
    node: str
    vector: list[float]


class Neighbor(BaseModel):
    node: str
    similarity: float
    """The cosine of the angle between the two vectors."""
