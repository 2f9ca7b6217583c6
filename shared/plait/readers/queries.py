"""Running one of a site's queries, read-only and streamed.

The address, the password and the SQL stay at the site. A driver's message may quote any of them, or
a cell, so an error gives only its kind, and the rest is printed on the worker's own standard error.
"""

import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote

from plait.errors import DataError
from plait.readers.formats.values import BATCH_CELLS
from plait.spec.sources import Query

_POSTGRES_TIMEOUTS = {"connect_timeout": 10, "tcp_user_timeout": 60_000, "keepalives_idle": 30}
_READ_ONLY = {
    "postgresql": ["SET TRANSACTION READ ONLY"],
    "oracle": ["SET TRANSACTION READ ONLY"],
    "mysql": ["SET SESSION TRANSACTION READ ONLY"],
    "mariadb": ["SET SESSION TRANSACTION READ ONLY"],
    "sqlite": ["PRAGMA query_only = ON"],
}
_PACKAGES = {
    "psycopg": "'psycopg[binary]'",
    "psycopg2": "psycopg2-binary",
    "MySQLdb": "mysqlclient",
    "mysql": "mysql-connector-python",
}


@contextmanager
def run_query(query: Query, where: str) -> Iterator[tuple[list[str], Iterator[Sequence[Any]]]]:
    """The result's column names, and its rows in batches. The transaction is never committed."""
    import sqlalchemy as sa

    for library in ("sqlalchemy", "psycopg"):  # A task's log goes to the coordinator.
        logging.getLogger(library).propagate = False
    problem, password = "cannot use the database's address", None
    try:
        url = sa.make_url(query.url)
        password = url.password or url.query.get("password")
        timeouts = _POSTGRES_TIMEOUTS if url.drivername == "postgresql+psycopg" else {}
        arguments = {name: value for name, value in timeouts.items() if name not in url.query}
        engine = sa.create_engine(url, poolclass=sa.NullPool, connect_args=arguments)
        problem = "cannot connect to the database"
        with engine.connect() as connection:
            problem = "the query failed"
            for statement in _READ_ONLY.get(engine.dialect.name, []):
                connection.exec_driver_sql(statement)
            # Without parameters, a % or a colon in the query is just that.
            connection.execution_options(stream_results=True, no_parameters=True)
            with connection.exec_driver_sql(query.query) as result:
                names = list(result.keys())
                if not result.returns_rows or not names:
                    raise DataError(f"{where}: the query gives no columns")
                yield names, result.partitions(max(BATCH_CELLS // len(names), 1))
        return
    except (DataError, MemoryError):
        raise
    except ImportError as error:
        module = (error.name or "psycopg").partition(".")[0]
        package = _PACKAGES.get(module, module)
        message = f"the database's driver is not installed; run `pip install {package}` at the site"
    except Exception as error:
        cause = getattr(error, "orig", None) or error
        detail = str(cause).partition("\n")[0]
        for secret in (str(password), quote(str(password), safe="")) if password else ():
            detail = detail.replace(secret, "***")
        print(f"{where}: {problem}: {detail}", file=sys.stderr, flush=True)
        message = f"{problem} ({type(cause).__name__}); the worker's own log says why"
    raise DataError(f"{where}: {message}")  # Out here, it has no link to the driver's error.
