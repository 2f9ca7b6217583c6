"""What a task checks before it joins its group, what it tells the others, and what it checks then.

An assignment is only the coordinator's word. What the members say of themselves is signed, if the
site has pinned its partners.
"""

import json
import os
from dataclasses import replace

from plait.api.work import JobTerms
from plait.collective import Group
from plait.errors import SecurityError
from plait.readers import Source
from plait.secure import Member, SiteKey
from plait.spec.part import Part
from plait.task import Algorithm, member_of
from plait_worker.approvals import Approvals
from plait_worker.messages import TaskSetup
from plait_worker.site_database import SiteDatabase
from plait_worker.task.differences import LEDGER_ID


def check_assignment(setup: TaskSetup) -> None:
    """Refuse a job that the site has not agreed to, before any file is opened."""
    work, policy = setup.assignment, setup.policy
    if work.part is not None and work.part.site != setup.site:
        raise SecurityError(f"site {setup.site!r} was given a part of site {work.part.site!r}")
    policy.check_analyst(setup.site, work.submitted_by)
    if policy.approval:
        approvals = Approvals(SiteDatabase(setup.state, setup.site))
        policy.check_approval(setup.site, *approvals.decisions([work.terms.digest()]))
        if work.part and work.part.model_copy(update={"share": 0}) not in work.site_parts:
            raise SecurityError(f"site {setup.site!r} was given a part that it has not approved")


def member_for(
    setup: TaskSetup, algorithm: Algorithm, source: Source | None, key: SiteKey | None
) -> Member:
    """The job's digest covers all that decides the result, but for the parts, which are `about`."""
    work, policy = setup.assignment, setup.policy
    shared = {"algorithm", "seed", "axis", "size", "files", "threads", "checkpoint_step"}
    job = work.model_dump(mode="json", include=shared)
    # As text, since the order of a mapping's keys may matter.
    job |= {"version": algorithm.version, "params": json.dumps(work.params)}
    if work.part and work.part.harmonising:
        job |= work.part.harmonising.shared
    member = member_of(setup.site, policy, source, work.sums, job)
    about = {
        **member.about,
        "part": work.part and work.part.model_dump(mode="json"),
        LEDGER_ID: os.urandom(16) if policy.min_difference else None,
    }
    return replace(member, about=about, key=key, partners=policy.partners)


def actual_terms(group: Group, setup: TaskSetup) -> JobTerms:
    """The job's terms, with the sites and parts that the members say they have."""
    work, site = setup.assignment, setup.site
    if work.part is None:
        return work.terms
    own = [member.about["part"] for member in group.members if member.site == site]
    parts = [Part.model_validate(part) for part in own if part and part["share"] == 0]
    sites = sorted({member.site for member in group.members})
    if setup.policy.approval:
        if sites != work.sites:
            raise SecurityError(
                f"site {site!r} approved a job of the sites {', '.join(work.sites)}, "
                f"but they are {', '.join(sites)}"
            )
        approved = [
            part.model_dump(mode="json") | {"share": share}
            for part in work.site_parts
            for share in range(part.shares)
        ]
        if own != approved:
            raise SecurityError(f"the tasks at site {site!r} have other parts than it approved")
    return work.terms.model_copy(update={"sites": sites, "parts": parts})
