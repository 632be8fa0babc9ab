"""How a placeholder is spelt: `[EMAIL_pkqzvbnxwtrmdhcfs]`.

No JSON encoder escapes its characters, and consonants never look like a word or like another kind of PII.
"""

import functools
import hashlib
import re
from collections.abc import Callable

from sluiceway.redaction.view import View
from sluiceway.store.sealing import TenantKeys

LETTERS = "bcdfghjklmnpqrstvwxz"
LENGTH = 17
"""The first letter says which key made the rest, which are 69 bits."""
UPSTREAM, STORED = "p", "s"
PLACEHOLDER = re.compile(rf"\[[A-Z][A-Z0-9_]{{0,31}}_[{LETTERS}]{{{LENGTH}}}\]")

UPSTREAM_LETTERS = f"{UPSTREAM}[{LETTERS}]{{{LENGTH - 1}}}"
UPSTREAM_PLACEHOLDER = re.compile(rf"\[([A-Z][A-Z0-9_]{{0,31}})_{UPSTREAM_LETTERS}\]")
UNDERSCORE = r"(?:\\{0,2}_|%5[Ff])"
"""As it is, or as a model escapes it for Markdown or a URL."""

_REPEATED = re.compile(rf"(?:(?<=_)|(?<=%5[Ff])){UPSTREAM_LETTERS}")
_ANY_LETTERS = re.compile(UPSTREAM_LETTERS)
_TO_LETTERS = bytes(ord(LETTERS[byte % len(LETTERS)]) for byte in range(256))
_SEPARATORS = re.compile(r"[ ().-]")
_SPACED_FREELY = frozenset({"PHONE", "CARD", "IBAN", "SSN", "CN_ID"})


def upstream_placeholder(keys: TenantKeys, kind: str, value: str) -> str:
    """One for each spelling of a value, so that each is restored as it was written."""
    return _spell(keys, UPSTREAM, kind, value)


def stored_placeholder(keys: TenantKeys, kind: str, value: str) -> str:
    """One for a value in any case, width or spacing. It has its own key, which no caller can exercise."""
    plain = View(value).text
    if kind in _SPACED_FREELY:
        plain = _SEPARATORS.sub("", plain)
    return _spell(keys, STORED, kind, plain if kind == "SECRET" else plain.lower())


def rekeyed(
    keys: TenantKeys, text: str, spelt: Callable[[str], tuple[str, str] | None] = lambda letters: None
) -> str:
    """With stored placeholders for upstream ones, which a model repeats and a caller can make by guessing."""
    if not holds_upstream_letters(text):
        return text
    return _REPEATED.sub(
        lambda match: letters_of(stored_placeholder(keys, *spelt(match[0]) or ("", match[0]))), text
    )


def holds_upstream_letters(text: str) -> bool:
    """Whether an upstream placeholder may be in the text, whatever has become of its brackets."""
    return bool(_ANY_LETTERS.search(text))


def kind_of(placeholder: str) -> str:
    return placeholder[1 : -LENGTH - 2]


def letters_of(placeholder: str) -> str:
    return placeholder[-LENGTH - 1 : -1]


@functools.lru_cache(maxsize=4096)
def _key(keys: TenantKeys, use: str) -> bytes:
    return keys.derive(f"placeholders {use}")


def _spell(keys: TenantKeys, use: str, kind: str, value: str) -> str:
    digest = hashlib.blake2b(
        value.encode(errors="surrogatepass"), key=_key(keys, use), digest_size=LENGTH - 1
    ).digest()
    return f"[{kind}_{use}{digest.translate(_TO_LETTERS).decode()}]"
