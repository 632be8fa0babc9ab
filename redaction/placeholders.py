"""How a placeholder is spelt: `[EMAIL_kqzvbnxwtrmdhcfs]`.

No JSON encoder escapes its characters, and consonants never look like a word or like another kind of PII.
"""

import functools
import hashlib
import re

from sluiceway.redaction.view import View
from sluiceway.store.sealing import TenantKeys

LETTERS = "bcdfghjklmnpqrstvwxz"
LENGTH = 16  # 69 bits
PLACEHOLDER = re.compile(rf"\[[A-Z][A-Z0-9_]{{0,31}}_[{LETTERS}]{{{LENGTH}}}\]")

_TO_LETTERS = bytes(ord(LETTERS[byte % len(LETTERS)]) for byte in range(256))
_SEPARATORS = re.compile(r"[ ().-]")
_SPACED_FREELY = frozenset({"PHONE", "CARD", "IBAN", "SSN", "CN_ID"})


def upstream_placeholder(keys: TenantKeys, kind: str, value: str) -> str:
    """One for each spelling of a value, so that each is restored as it was written."""
    return _spell(_key(keys, "upstream placeholders"), kind, value)


def stored_placeholder(keys: TenantKeys, kind: str, value: str) -> str:
    """One for a value in any case, width or spacing. It has its own key, which no caller can exercise."""
    plain = View(value).text
    if kind in _SPACED_FREELY:
        plain = _SEPARATORS.sub("", plain)
    return _spell(_key(keys, "stored placeholders"), kind, plain if kind == "SECRET" else plain.lower())


@functools.lru_cache(maxsize=4096)
def _key(keys: TenantKeys, purpose: str) -> bytes:
    return keys.derive(purpose)


def _spell(key: bytes, kind: str, value: str) -> str:
    digest = hashlib.blake2b(value.encode(errors="surrogatepass"), key=key, digest_size=LENGTH).digest()
    return f"[{kind}_{digest.translate(_TO_LETTERS).decode()}]"
