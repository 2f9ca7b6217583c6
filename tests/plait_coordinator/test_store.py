import asyncio
import sqlite3
import subprocess
import sys
from contextlib import ExitStack, closing

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from plait.api.schemas import TokenRequest
from plait.errors import InputError
from plait_coordinator.settings import admin_token
from plait_coordinator.store import CoordinatorStore
from plait_coordinator.store.blobs import ArtifactDiskFullError
from plait_coordinator.store.migrations import migrate
from plait_coordinator.store.tables import REVISION, metadata
from tests.promises.store import HERE
from tests.support.postgres import Postgres


def receive(store, *chunks, size=None):
    async def stream():
        for chunk in chunks:
            if isinstance(chunk, Exception):
                raise chunk
            yield chunk

    return asyncio.run(store.folder.receive(stream(), size))


def files(state):
    return sorted(path.read_bytes() for path in state.glob("artifacts/*.blob"))


def test_the_migrations_make_exactly_todays_tables():
    with sa.create_engine("sqlite://").begin() as connection:
        migrate(connection)
        context = MigrationContext.configure(connection)
        assert compare_metadata(context, metadata) == []
        assert context.get_current_revision() == REVISION


def test_a_new_database_is_one_that_later_migrations_can_take_on(tmp_path):
    with closing(CoordinatorStore(tmp_path, None)) as store, store.transaction() as connection:
        migrate(connection)
        context = MigrationContext.configure(connection)
        assert (context.get_current_revision(), compare_metadata(context, metadata)) == (
            REVISION,
            [],
        )


def copy_to_postgres(file, url):
    """Make the first release's tables, and fill them from a SQLite file."""
    source = sa.create_engine(f"sqlite:///{file}")
    target = sa.create_engine(url.replace("postgresql:", "postgresql+psycopg:"))
    with source.begin() as old, target.begin() as new:
        migrate(new, "0001")
        (tables := sa.MetaData()).reflect(old)
        for table in tables.sorted_tables:
            rows = [row._asdict() for row in old.execute(table.select())]
            if rows and table.name != "alembic_version":
                new.execute(sa.Table(table.name, sa.MetaData(), autoload_with=new).insert(), rows)
    source.dispose()
    target.dispose()


@pytest.mark.parametrize("kind", ["sqlite", pytest.param("postgres", marks=pytest.mark.slow)])
def test_the_first_releases_jobs_stay_visible_and_its_tokens_never_expire(tmp_path, kind):
    with closing(sqlite3.connect(tmp_path / "plait.db")) as database, database:
        database.executescript((HERE / "state-1/plait.sql").read_text())
        database.execute("INSERT INTO tokens VALUES ('old', 'digest', 'analyst', NULL, 1e9)")
        ids = [id for (id,) in database.execute("SELECT id FROM jobs ORDER BY number DESC")]
    with ExitStack() as stack:
        url = stack.enter_context(Postgres()).url if kind == "postgres" else None
        if url:
            copy_to_postgres(tmp_path / "plait.db", url)
        with closing(CoordinatorStore(tmp_path, url)) as store:
            made = store.tokens.add(TokenRequest(name="new", role="reader", expires_in_days=1))
        store = stack.enter_context(closing(CoordinatorStore(tmp_path, url)))
        assert [job.id for job in store.jobs.page(100, None, None, "new")[0]] == ids != []
        tokens = store.tokens.named()
        assert (tokens["old"].expires_at, tokens["new"].expires_at) == (None, made.expires_at)


def test_a_coordinator_starts_without_the_libraries_that_it_seldom_needs():
    code = "import sys, plait_coordinator.server; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "fastapi" in loaded
    assert not loaded & {"alembic", "httpx", "numpy", "polars"}


def test_a_database_from_a_newer_version_is_refused(tmp_path):
    CoordinatorStore(tmp_path, None).close()
    with closing(sqlite3.connect(tmp_path / "plait.db")) as database, database:
        database.execute("UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(InputError, match="a newer version"):
        CoordinatorStore(tmp_path, None)


def test_a_file_goes_with_the_last_row_that_names_it(tmp_path):
    with closing(CoordinatorStore(tmp_path, None)) as store:
        shared, own = receive(store, b"shared"), receive(store, b"own")
        store.blobs.put("j1", "artifact", "a", shared)
        store.blobs.put("j1", "artifact", "b", own)
        store.blobs.put("j2", "input", "a", shared)
        store.blobs.delete_all("j1")
    assert files(tmp_path) == [b"shared"]


def test_a_transaction_that_fails_removes_no_file_and_the_next_start_sweeps_strays(tmp_path):
    with closing(CoordinatorStore(tmp_path, None)) as store:
        old, new = receive(store, b"old"), receive(store, b"new")
        store.blobs.put("j", "artifact", "a", old)
        with pytest.raises(KeyError), store.transaction():  # noqa: PT012
            store.blobs.put("j", "artifact", "a", new)
            raise KeyError
        assert store.blobs.get("j", "artifact", "a") == old
    assert files(tmp_path) == [b"new", b"old"]
    CoordinatorStore(tmp_path, None).close()
    assert files(tmp_path) == [b"old"]


def test_an_upload_that_is_cut_or_cannot_fit_leaves_nothing(tmp_path):
    with closing(CoordinatorStore(tmp_path, None)) as store:
        with pytest.raises(ConnectionError):
            receive(store, bytes(2 << 20), ConnectionError())
        with pytest.raises(ArtifactDiskFullError, match="artifact disk is full"):
            receive(store, b"", size=1 << 62)
    assert files(tmp_path) == []


def test_the_admin_token_is_made_once_and_only_its_owner_can_read_it(tmp_path):
    with pytest.raises(InputError, match="holds no admin token"):
        admin_token(tmp_path, create=False)
    assert (
        admin_token(tmp_path) == admin_token(tmp_path, create=False) != admin_token(tmp_path / "b")
    )
    assert (tmp_path / "admin-token").stat().st_mode & 0o777 == 0o600
