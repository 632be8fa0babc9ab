"""Whose text is being masked."""

import msgspec

from sluiceway.redaction.settings import PiiSettings
from sluiceway.store.sealing import TenantKeys


class Scope(msgspec.Struct, frozen=True, kw_only=True):
    keys: TenantKeys
    settings: PiiSettings
    run_id: str
    key: str
    """The name of the API key that began the run. Values are restored only for it and `user_id`."""
    user_id: str | None = None
    thread: str | None = None
    lasting: bool = True
    """False when the gateway made the run id up for a lone call."""
