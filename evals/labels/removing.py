"""Taking a stored label back."""

from sluiceway.evals.labels.stored import save_labels
from sluiceway.store.errors import Refusal
from sluiceway.store.records.base import now
from sluiceway.store.records.labels import BY_MODEL, Label
from sluiceway.store.store import Store


async def remove_label(store: Store, tenant: str, run_id: str, source: str) -> Label:
    """Leave the run unlabelled, with no earlier label in force. The source `model` removes a model's."""
    found = await store.warehouse.rows(
        """SELECT user_id, expected FROM label_updates
        WHERE tenant = ? AND run_id = ? AND (source = ?) = ? ORDER BY seq DESC LIMIT 1""",
        *(tenant, run_id, BY_MODEL, source == BY_MODEL),
    )
    if not found or found[0]["expected"] is None:
        whose = "a model" if source == BY_MODEL else "a person"
        raise Refusal(404, "not_found", f"`{tenant}` has no run `{run_id}` with a label from {whose}.")
    removal = Label(
        tenant=tenant,
        run_id=run_id,
        user_id=found[0]["user_id"],
        expected=None,
        source=source,
        labelled_at=now(),
    )
    await save_labels(store, [removal])
    return removal
