"""What a gateway checks before it joins others on a database, each with the words to put it right."""

import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING

from sluiceway.gateway.app.config import Config
from sluiceway.graph.runtime import Runtime
from sluiceway.store.database import Database
from sluiceway.store.errors import SluicewayError
from sluiceway.store.sealing import SECRET_VARIABLE
from sluiceway.store.store import Store

if TYPE_CHECKING:
    from sluiceway.graph.temporal.worker import Temporal

log = logging.getLogger(__name__)


def check_settings(config: Config) -> None:
    if config.temporal and not config.database:
        raise SluicewayError(
            "`temporal` needs `database`: runs are kept in PostgreSQL, and Temporal holds only their ids."
        )


async def check_folder(config: Config, store: Store) -> None:
    if config.database:
        check_sharing(config, store.folder, await has_keys(store.db))


async def has_keys(db: Database) -> bool:
    return bool(await db.read(lambda tx: tx.one("SELECT 1 FROM tenant_keys LIMIT 1")))


def check_sharing(config: Config, folder: Path, is_sealed: bool) -> None:
    """One gateway can keep its secret in a file. Replicas, each with its own folder, cannot."""
    if not is_sealed and (folder / "sluiceway.sqlite").exists():
        raise SluicewayError(
            f"`database` is empty, and {folder} holds an embedded installation."
            " Run `sluiceway move-to-postgres` to take it along, or set `data` to another folder."
        )
    if os.environ.get(SECRET_VARIABLE):
        return
    need, file = f"Replicas need the same {SECRET_VARIABLE}, and it is not set.", folder / "secret"
    if file.exists():
        log.warning("%s Before you add one, set it everywhere to the text of %s.", need, file)
    elif is_sealed:
        raise SluicewayError(
            f"{need} Set it to the secret that this database was sealed with."
            " If the first gateway had none, that is the text of the file `secret` in its data folder."
        )
    elif config.temporal:
        raise SluicewayError(f"{need} Make one with `openssl rand -base64 32`.")
    else:
        log.warning("%s This gateway keeps a secret of its own in %s.", need, file)


def link_to_temporal(address: str, store: Store, runtime: Runtime) -> "Temporal":
    try:
        from sluiceway.graph.temporal.worker import Temporal
    except ImportError as error:
        raise SluicewayError("`temporal` needs Temporal's SDK. Install the `temporal` extra.") from error
    temporal = Temporal(address, store, runtime)
    runtime.schedule_with(temporal.notify)
    return temporal
