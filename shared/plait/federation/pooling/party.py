"""A task as one party to a federated computation: its group, its site and the site's policy."""

from dataclasses import dataclass

from plait.collective import Group
from plait.policy import Policy


@dataclass(frozen=True)
class Party:
    group: Group
    site: str
    policy: Policy

    def disclose_rows(self, what: str) -> None:
        """Declare that `what` is about to send values of single rows."""
        self.policy.check_row_level(self.site, what)
