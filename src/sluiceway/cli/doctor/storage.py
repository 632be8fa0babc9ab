"""Checks of the data folder, the database and the secret. They only read."""

import os
import shutil
from pathlib import Path
from typing import NamedTuple

from sluiceway.cli.doctor.called_tools import tools_called
from sluiceway.cli.doctor.report import Logged, Report
from sluiceway.gateway.app import replicas
from sluiceway.gateway.app.config import Config
from sluiceway.policy.registry import PolicyFolder
from sluiceway.policy.tenants import TABLE, Tenants
from sluiceway.store.database import Database
from sluiceway.store.errors import SluicewayError, StoreUnavailable
from sluiceway.store.schema import pending
from sluiceway.store.sealing import SECRET_VARIABLE
from sluiceway.store.store import has_table, keyring_of, open_to_read

LEAST_FREE_BYTES = 100 * 2**20
FIRST_AFTER_RELEASE_1 = "0010_sealing.sql"
_MAY_WRITE = (
    "SELECT coalesce(has_table_privilege(to_regclass('migrations'), 'INSERT'),"
    " has_schema_privilege(current_schema(), 'CREATE'))"
)


class Stored(NamedTuple):
    tenants: Tenants
    """With the admin API's among them."""
    called: dict[str, set[str]]


async def check(report: Report, config: Config, policies: PolicyFolder) -> Stored | None:
    folder, db = Path(config.data), None
    with report.checking("data folder"):
        _check_folder(report, folder)
    with report.checking("secret"):
        if (file := folder / "secret").is_file() and file.stat().st_mode & 0o044:
            raise SluicewayError(f"Other users may read {file}. Run `chmod 600` on it.")
    try:
        db = open_to_read(folder, config.database)
        is_made = await _check_format(report, config, db, policies)
        return await _check_secret(report, config, db if is_made else None, policies)
    except (SluicewayError, OSError) as error:
        remedy = (
            "Check that the server is running, and the host, user, password and name in `database`."
            if config.database
            else "Give the gateway's user access to it, or restore it from a backup if it is damaged."
        )
        has_remedy = not isinstance(error, StoreUnavailable | OSError)
        report.add("fault", "database", error if has_remedy else f"{str(error).rstrip('.')}. {remedy}")
        report.add("warning", "secret", "It can be tried only once the database opens.")
        return None
    finally:
        if db:
            await db.close()


def _check_folder(report: Report, folder: Path) -> None:
    nearest = next(each for each in (folder, *folder.parents) if os.path.lexists(each))
    if not nearest.is_dir():
        raise SluicewayError(f"{nearest} is not a folder. Move it, or set `data` to another place.")
    for path in (nearest, *folder.glob("sluiceway.*"), *folder.glob("processes")):
        if not os.access(path, os.W_OK) and path.exists():
            remedy = "Give it to the gateway's user with `chown`, or set `data` to another place."
            report.add("fault", "data folder", f"Cannot write to {path}. {remedy}")
    free = shutil.disk_usage(nearest).free
    if free < LEAST_FREE_BYTES:
        raise SluicewayError(
            f"The disk of {folder} has {free // 2**20} MB left, and calls are refused when it is full."
            " Make room, and set `retention_days` in the policies."
        )
    report.passed("data folder", f"{folder} can be written, and has {free / 2**30:.1f} GB free.")


async def _check_format(report: Report, config: Config, db: Database | None, policies: PolicyFolder) -> bool:
    """Whether a gateway has made its tables."""
    if db and config.database and not (await db.read(lambda tx: tx.all(_MAY_WRITE)))[0][0]:
        raise SluicewayError("Its user cannot write the gateway's tables. Make it their schema's owner.")
    if not (db and await has_table(db, "migrations")):
        report.passed("database", "It is new, and the first start will make its tables.")
        return False
    if not await has_table(db, "installation"):
        raise SluicewayError("It holds another program's tables. Give the gateway a database of its own.")
    if due := pending({name for (name,) in await db.read(lambda tx: tx.all("SELECT name FROM migrations"))}):
        advice = "The release that wrote it cannot open it afterwards, so stop that one and back it up first."
        report.add("warning", "database", f"The next start will upgrade it, from {due[0]} on. {advice}")
        if FIRST_AFTER_RELEASE_1 in due:
            _check_agent_keys(report, policies)
    else:
        report.passed("database", f"{'PostgreSQL' if config.database else 'SQLite'} is up to date.")
    return True


def _check_agent_keys(report: Report, folder: PolicyFolder) -> None:
    """A valid policy of the first release may now refuse calls, which would show only in production."""
    for tenant, loaded in folder.policies.by_tenant.items():
        for key in loaded.policy.keys:
            if key.agent and key.for_users is None:
                change = f"After the upgrade, the key `{key.name}` of `{tenant}` cannot act for end users."
                report.add("warning", "policies", f"{change} If it has to, give it `for_users: true`.")


async def _check_secret(
    report: Report, config: Config, db: Database | None, policies: PolicyFolder
) -> Stored | None:
    folder, warnings = Path(config.data), Logged.from_here()
    is_sealed = db is not None and await replicas.has_keys(db)
    with report.checking("secret"):
        if config.database:
            replicas.check_sharing(config, folder, is_sealed)
        for warning in warnings:
            report.add("warning", "secret", warning)
        if not (db and is_sealed):
            report.passed("secret", f"Nothing is sealed yet. Without {SECRET_VARIABLE}, a start makes one.")
            return None
        await (keyring := await keyring_of(db, folder)).unlock()
        report.passed("secret", "It opens this database.")
        if await has_table(db, TABLE):
            await (tenants := Tenants(policies, db, keyring)).catch_up()
            return Stored(tenants, await tools_called(db, keyring, tenants))
    return None
