"""Withholding signed thinking from a caller whose replies are masked.

The provider refuses a block whose text has changed. So the text travels sealed in the signature, and is put
back when the block returns.
"""

import base64

import msgspec

from sluiceway.conversation.messages import SIGNED_TEXT
from sluiceway.conversation.values import Object, string
from sluiceway.store.errors import bad_request
from sluiceway.store.sealing import BrokenSeal, TenantKeys

MARK = "sluiceway."
_ROW = "thinking"


def withheld(keys: TenantKeys, block: Object) -> Object:
    """The fields of a signed block as the caller gets them."""
    key = SIGNED_TEXT[block["type"]]
    sealed = keys.seal(msgspec.json.encode({key: block.get(key), "signature": block["signature"]}), _ROW)
    return {key: "", "signature": MARK + base64.b64encode(sealed).decode()}


def put_back(keys: TenantKeys, block: Object) -> None:
    if (signature := string(block, "signature") or "").startswith(MARK):
        try:
            block |= msgspec.json.decode(keys.unseal(base64.b64decode(signature.removeprefix(MARK)), _ROW))
        except (ValueError, BrokenSeal):
            raise bad_request(
                "A thinking block's `signature` has been changed, or is another tenant's."
            ) from None
