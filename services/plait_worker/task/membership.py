"""What a task checks before it joins its group, what it tells the others, and what it checks then.

An assignment is only the coordinator's word. What the members say of themselves is signed, if the
site has pinned its partners.
"""

import json
import os
from dataclasses import replace

from plait.api.work import Assignment
from plait.collective import Group
from plait.errors import SecurityError
from plait.readers import Source
from plait.secure import Member, SiteKey
from plait.task import Algorithm, member_of
from plait_worker.approvals import Approvals
from plait_worker.messages import TaskSetup
from plait_worker.site_database import SiteDatabase
from plait_worker.task.differences import LEDGER_ID


def check_assignment(setup: TaskSetup) -> None:
    """Refuse a job that the site has not agreed to, before any file is opened."""
    work, policy = setup.assignment, setup.policy
    if (part := work.part) is not None:
        is_listed = part.model_copy(update={"share": 0}) in work.site_parts
        if part.site != setup.site or not is_listed:
            raise SecurityError(f"site {setup.site!r} was given a part that the job does not list")
    policy.check_analyst(setup.site, work.submitted_by)
    if policy.approval:
        approvals = Approvals(SiteDatabase(setup.state, setup.site))
        policy.check_approval(setup.site, *approvals.decisions([work.terms.digest()]))


def member_for(
    setup: TaskSetup, algorithm: Algorithm, source: Source | None, key: SiteKey | None
) -> Member:
    """The job's digest covers all that decides the result, but for the parts, which are `about`."""
    work, policy = setup.assignment, setup.policy
    shared = {"algorithm", "seed", "axis", "size", "sites", "files", "threads", "checkpoint_step"}
    job = work.model_dump(mode="json", include=shared)
    # As text, since the order of a mapping's keys may matter.
    job |= {"version": algorithm.version, "params": json.dumps(work.params)}
    member = member_of(setup.site, policy, source, work.sums, job)
    about = {
        **member.about,
        "part": work.part and work.part.model_dump(mode="json"),
        LEDGER_ID: os.urandom(16) if policy.min_difference else None,
    }
    return replace(member, about=about, key=key, partners=policy.partners)


def check_members(group: Group, site: str, work: Assignment) -> None:
    """Refuse a group whose sites, or whose parts at this site, are not those of the job's terms."""
    if work.part is None:
        return
    if (sites := sorted({member.site for member in group.members})) != work.sites:
        raise SecurityError(
            f"site {site!r} was told that the job's sites are {', '.join(work.sites)}, "
            f"but they are {', '.join(sites)}"
        )
    told = [
        part.model_dump(mode="json") | {"share": share}
        for part in work.site_parts
        for share in range(part.shares)
    ]
    if [member.about["part"] for member in group.members if member.site == site] != told:
        raise SecurityError(f"the tasks at site {site!r} have other parts than it was told of")
