"""The commands that run the services."""

import logging
import os
import shlex
import signal
from contextlib import suppress
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from plait_cli.logs import LogFormat, LogLevel, start_logging
from plait_cli.options import DEFAULT_URL, Ca, RouteChoice, RouteFlag, SiteState, Url, flag
from plait_cli.terminal import say, show
from plait_coordinator.settings import Settings
from plait_coordinator.settings import admin_token as stored_token

TaskUsersChoice = StrEnum("TaskUsersChoice", "auto required off")
AdminToken = Annotated[
    str | None,
    flag("--admin-token", "By default one is made and kept in the state folder.", metavar="TOKEN"),
]
Lease = Annotated[
    float,
    flag("--lease", "How long a worker may be silent.", metavar="SECONDS", min=0.1, max=3600),
]
Level = Annotated[LogLevel, flag("--log-level", "The least that is logged.", case_sensitive=False)]
Format = Annotated[LogFormat, flag("--log-format", "How log lines are written.")]
Policy = Annotated[str, flag("--policy", "open, guarded or a policy file.", metavar="POLICY")]
Port = Annotated[int, flag("--port", "0 takes a free one.", metavar="PORT", min=0, max=65535)]
Slots = Annotated[
    int | None,
    flag("--slots", "Tasks that a worker runs at once; by default, its CPUs.", metavar="N", min=1),
]


def up(
    sites: Annotated[
        list[str] | None,
        flag("--site", "A site and its data folder; by default local=.", metavar="NAME=DIR"),
    ] = None,
    state: Annotated[
        Path | None,
        flag("--state", "Keep jobs and the token here.", metavar="DIR", file_okay=False),
    ] = None,
    port: Port = Settings.port,
    slots: Slots = None,
    policy: Policy = "open",
    admin_token: AdminToken = None,
    log_level: Level = LogLevel.INFO,
) -> None:
    """Run a whole cluster on this machine, until Ctrl-C."""
    from plait_cli.local import LocalCluster, LocalSite
    from plait_worker.settings import cpu_count

    folders = _folders_by_site(sites or ["local=."])
    cluster = LocalCluster(
        policy=policy, port=port, state=state, token=admin_token, log_level=log_level, reducer=True
    )
    with suppress(KeyboardInterrupt), cluster:
        cluster.start(
            [LocalSite(name, data, slots or cpu_count()) for name, data in folders.items()]
        )
        say(f"Plait is up at {cluster.url}. Ctrl-C stops it. In another terminal:")
        show(f"export PLAIT_URL={cluster.url} PLAIT_TOKEN={shlex.quote(cluster.token)}")
        cluster.wait()


def coordinator(
    state: Annotated[
        Path, flag("--state", "Where jobs and artifacts are kept.", metavar="DIR", file_okay=False)
    ],
    redis_url: Annotated[str, flag("--redis-url", "Redis's address.", metavar="URL")],
    host: Annotated[str, flag("--host", "The address to listen on.", metavar="HOST")] = "127.0.0.1",
    port: Port = Settings.port,
    lease: Lease = Settings.lease,
    database_url: Annotated[
        str | None, flag("--database-url", "By default SQLite, in the state folder.", metavar="URL")
    ] = None,
    admin_token: AdminToken = None,
    tls_cert: Annotated[
        Path | None,
        flag("--tls-cert", "Serve HTTPS with this certificate.", metavar="FILE", exists=True),
    ] = None,
    tls_key: Annotated[
        Path | None, flag("--tls-key", "The certificate's key.", metavar="FILE", exists=True)
    ] = None,
    public_url: Annotated[
        str | None, flag("--public-url", "The coordinator's address for sites.", metavar="URL")
    ] = None,
    public_redis_url: Annotated[
        str | None, flag("--public-redis-url", "Redis's address for sites.", metavar="URL")
    ] = None,
    ca: Ca = None,
    task_users: Annotated[
        TaskUsersChoice,
        flag("--task-users", "Whether each task gets a Redis ACL user."),
    ] = TaskUsersChoice.auto,
    reducer_password: Annotated[
        str | None,
        flag("--reducer-password", "Keep the Redis user plait-reducer.", metavar="PASSWORD"),
    ] = None,
    max_upload: Annotated[
        int, flag("--max-upload", "The largest file or checkpoint.", metavar="MIB", min=1)
    ] = Settings.max_upload,
    keep_days: Annotated[
        float | None, flag("--keep-days", "Remove a job this long after its end.", metavar="DAYS")
    ] = None,
    max_requests: Annotated[
        int, flag("--max-requests", "Each token's requests in a second.", metavar="N", min=1)
    ] = Settings.max_requests,
    max_queued_jobs: Annotated[
        int, flag("--max-queued-jobs", "Each token's jobs that wait to run.", metavar="N", min=1)
    ] = Settings.max_queued_jobs,
    log_level: Level = LogLevel.INFO,
    log_format: Format = LogFormat.TEXT,
) -> None:
    """Run the coordinator, which takes jobs and hands out their tasks."""
    if (tls_cert is None) != (tls_key is None):
        raise typer.BadParameter("give both or neither", param_hint="--tls-cert/--tls-key")
    from plait_coordinator.server import serve

    start_logging("coordinator", log_level, log_format)
    settings = Settings(
        state=state,
        redis_url=redis_url,
        host=host,
        port=port,
        lease=lease,
        database_url=database_url,
        admin_token=admin_token,
        tls_cert=tls_cert,
        tls_key=tls_key,
        public_url=public_url,
        public_redis_url=public_redis_url,
        ca=ca,
        task_users=task_users.value,  # type: ignore[arg-type]
        reducer_password=reducer_password,
        max_upload=max_upload,
        keep_days=keep_days,
        max_requests=max_requests,
        max_queued_jobs=max_queued_jobs,
    )
    serve(settings)


def gateway(
    redis_url: Annotated[str, flag("--redis-url", "The coordinator's Redis.", metavar="URL")],
    url: Url = DEFAULT_URL,
    host: Annotated[str, flag("--host", "The address to listen on.", metavar="HOST")] = "127.0.0.1",
    port: Port = Settings.port + 1,
    ca: Ca = None,
    log_level: Level = LogLevel.INFO,
    log_format: Format = LogFormat.TEXT,
) -> None:
    """Serve the tunnel to Redis alone, to take its traffic off the coordinator."""
    from plait_coordinator.gateway.standalone import serve

    start_logging("gateway", log_level, log_format)
    serve(url, redis_url, host, port, ca)


def reducer(
    redis_url: Annotated[str, flag("--redis-url", "The Redis beside it.", metavar="URL")],
    ca: Ca = None,
    ready_file: Annotated[
        Path | None,
        flag("--ready-file", "Made once it serves.", metavar="FILE", dir_okay=False),
    ] = None,
    log_level: Level = LogLevel.INFO,
    log_format: Format = LogFormat.TEXT,
) -> None:
    """Add up the arrays of every group on a Redis, so that sites on slow links move less."""
    from plait.reducer import serve
    from plait.transport.urls import trusting

    start_logging("reducer", log_level, log_format)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if ready_file is not None:
        ready_file.unlink(missing_ok=True)
    with suppress(KeyboardInterrupt):
        serve(trusting(redis_url, ca), ready_file.touch if ready_file else lambda: None)


def worker(
    site: Annotated[str, flag("--site", "The site's name.", metavar="NAME")],
    data: Annotated[
        Path,
        flag(
            "--data", "The one folder that jobs read.", metavar="DIR", exists=True, file_okay=False
        ),
    ],
    token: Annotated[str, flag("--token", "The site's token, or the admin's.", metavar="TOKEN")],
    slots: Slots = None,
    policy: Policy = "guarded",
    url: Url = DEFAULT_URL,
    ca: Ca = None,
    redis_url: Annotated[
        str | None, flag("--redis-url", "By default the coordinator tells it.", metavar="URL")
    ] = None,
    route: RouteFlag = RouteChoice.auto,
    audit_log: Annotated[
        Path | None,
        flag("--audit-log", "By default in ~/.local/state/plait.", metavar="FILE", dir_okay=False),
    ] = None,
    key: Annotated[
        Path | None,
        flag(
            "--key",
            "The site's key, from `plait key`.",
            metavar="FILE",
            exists=True,
            dir_okay=False,
        ),
    ] = None,
    state: SiteState = None,
    sources: Annotated[
        Path | None,
        flag(
            "--sources", "The site's database queries.", metavar="FILE", exists=True, dir_okay=False
        ),
    ] = None,
    ready_file: Annotated[
        Path | None,
        flag(
            "--ready-file", "Made once the worker has registered.", metavar="FILE", dir_okay=False
        ),
    ] = None,
    log_level: Level = LogLevel.INFO,
    log_format: Format = LogFormat.TEXT,
) -> None:
    """Run a worker, which runs tasks on a site's data."""
    from plait_worker.service import serve
    from plait_worker.settings import WorkerSettings, cpu_count

    start_logging(f"worker {site}", log_level, log_format)
    settings = WorkerSettings(
        url=url,
        token=token,
        site=site,
        data=data,
        slots=slots or cpu_count(),
        policy=policy,
        redis_url=redis_url,
        ca=ca,
        audit_log=audit_log or _default_audit_log(site),
        key=key,
        state=state,
        route=route.value,  # type: ignore[arg-type]
        sources=sources,
    )
    if ready_file is not None:
        ready_file.unlink(missing_ok=True)
    serve(settings, ready_file.touch if ready_file else None)


def token(
    state: Annotated[Path, flag("--state", "The coordinator's state folder.", metavar="DIR")],
    admin_token: AdminToken = None,
) -> None:
    """Print the coordinator's admin token."""
    show(stored_token(state, admin_token, create=False))


def _default_audit_log(site: str) -> Path | None:
    from plait_worker.site_database import default_state_folder

    with suppress(OSError, RuntimeError):
        folder = default_state_folder()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            return folder / f"{site}.audit.jsonl"
    logging.warning("the audit log goes only to this log; --audit-log names a file for it")
    return None


def _folders_by_site(pairs: list[str]) -> dict[str, Path]:
    folders: dict[str, Path] = {}
    for pair in pairs:
        name, _, path = pair.partition("=")
        # A shell leaves the ~ in `NAME=~/data` alone.
        folder = Path(os.path.expanduser(path))  # noqa: PTH111
        if not name or not path:
            raise typer.BadParameter(f"{pair!r} is not NAME=DIR", param_hint="--site")
        if name in folders:
            raise typer.BadParameter(f"{name!r} is given twice", param_hint="--site")
        if not folder.is_dir():
            raise typer.BadParameter(f"{path!r} is not a folder", param_hint="--site")
        folders[name] = folder.absolute()
    return folders
