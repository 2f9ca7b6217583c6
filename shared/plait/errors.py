"""Every error that Plait raises on purpose.

The tree says what to do next. An `InputError` wants the request or the data mended, and would
come again on another try. A `GroupError` is an accident of one attempt, and another may succeed.
A `UsageError` is a bug in the calling program. A `SecurityError` needs a person to look into it.
"""


class PlaitError(Exception):
    """The root of all of Plait's errors."""


class InputError(PlaitError, ValueError):
    """A job, a parameter or an argument is wrong."""


class DataError(InputError):
    """A site's data cannot be used. The message gives the place and never a cell's value."""


class DataChanged(InputError):
    """A site's file changed while it was in use, so the rows already read may not match it."""


class PolicyError(InputError):
    """A site's policy refuses the work. The message names the site and the rule."""


class UsageError(PlaitError, RuntimeError):
    """The library was called in a way that it does not allow."""


class MismatchError(UsageError):
    """The ranks of a group made calls that do not match."""


class SecurityError(PlaitError):
    """A site, a key, a job or a sealed message is not what it should be. Do not just try again."""


class GroupError(PlaitError):
    """The group cannot go on. Its results so far stand, and a new group may carry on from them."""


class PeerError(GroupError):
    """Another rank left, raised or died. `rank` is the one where the trouble began."""

    def __init__(self, group: str, rank: int, why: str) -> None:
        super().__init__(group, rank, why)
        self.group, self.rank, self.why = group, rank, why

    def __str__(self) -> str:
        return f"rank {self.rank} of group {self.group!r} {self.why}"


class GroupTimeoutError(GroupError):
    """The `ranks` that were awaited sent nothing in time."""

    def __init__(self, message: str, ranks: list[int]) -> None:
        super().__init__(message, ranks)
        self.ranks = ranks

    def __str__(self) -> str:
        return str(self.args[0])


class TransportError(GroupError):
    """Redis cannot be reached, has lost the group's streams or holds a damaged entry."""


class RedisFullError(TransportError):
    """Redis stayed at its memory limit for longer than a writer waits."""
