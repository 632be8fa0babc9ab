"""Keeping the credentials of an upstream or an agent out of what it sends back."""

import base64
import contextlib
import functools
import re
from collections.abc import Iterable, Iterator, Mapping
from html.entities import codepoint2name
from urllib.parse import unquote, urlsplit

import msgspec

from sluiceway.policy.tokens import TOKEN_PREFIX
from sluiceway.store.records.base import Json

REDACTED = b"[redacted]"
SHORTEST_SECRET = 16
"""Anything shorter may be an ordinary word or a version, so it is taken out only of errors."""
SHORTEST_KEY = 8
"""Anything shorter counts only if it is no word and no number: `sk-1234` does, and `ollama` does not."""

_CREDENTIAL_NAME = re.compile(r"key|token|secret|auth|pass|cookie|sig|cred|^code$", re.IGNORECASE)
_RANDOM = re.compile(r"(?=[a-z]{0,7}\d)[a-z\d]{8}|[a-z\d]{16}", re.IGNORECASE)
_RUN_TOKEN = re.compile(TOKEN_PREFIX.encode() + rb"[\w-]{40,}")
_GAP = r"(?:(?<!\*)\*{3,}+|(?<!\.)\.{3,}+|[xX]{4,64}+|(?:…|•|\\u202[26]){1,64}+)"
_IN_KEY = r"(?:[\w+/=&-]|\\/)"


class Scrubber:
    def __init__(
        self,
        keys: Iterable[str | None],
        headers: Mapping[str, str],
        urls: Iterable[str],
        other_keys: Iterable[str] = (),
    ) -> None:
        """`other_keys` are those that other tenants use at the same upstream."""
        self._other_keys = other_keys
        self._secrets = _secrets_in(tuple(filter(None, keys)), tuple(headers.items()), tuple(urls))
        self._signs = [sign for each in self._secrets if each.is_unmistakable for sign in each.signs]

    def reply(self, data: bytes) -> bytes:
        """Takes out only what cannot be there by chance."""
        for sign in self._signs:
            if data.find(sign) >= 0:  # for bytes, `in` takes twice as long
                for secret in self._secrets:
                    data = secret.removed_from(data) if secret.is_unmistakable else data
                break
        return data

    def error(self, data: bytes) -> bytes:
        """Servers quote a rejected credential, whole or starred out, wherever it was sent."""
        for secret in self._secrets:
            data = secret.removed_from(data)
        for key in filter(_can_be_told, self._other_keys):
            data = data.replace(key.encode(), REDACTED)
        for secret in self._secrets:
            data = secret.elided.sub(REDACTED, data)
        return _RUN_TOKEN.sub(REDACTED, data)

    def value(self, value: Json, *, is_error: bool = True) -> Json:
        """The same object if it holds no credential, and otherwise a copy without."""
        data = msgspec.json.encode(value)
        clean = self.error(data) if is_error else self.reply(data)
        if clean == data:
            return value
        try:
            return msgspec.json.decode(clean)
        except msgspec.DecodeError:  # a key of digits alone stood there as a number
            return type(value)()


class _Secret:
    """One credential, as it is and in the encodings that servers quote it in."""

    def __init__(self, text: str, is_credential: bool) -> None:
        self.text = text.encode()
        self.is_unmistakable = is_credential and len(text) >= SHORTEST_SECRET
        forms = [text, *_in_base64(self.text)] if len(text) >= SHORTEST_KEY else [text]
        # No encoding changes letters or digits, so a quick search for them spares nearly every reply.
        self.signs = [max(re.split(rb"[^A-Za-z0-9]", each.encode()), key=len) for each in forms]
        self._pattern = re.compile("|".join("".join(map(_spellings, each)) for each in forms).encode())
        # As in `sk-ab***yz` and `****wxyz`. Only the very ends are compared: a caller whose guesses an error
        # echoes could otherwise learn the secret from what is taken out, one character after another.
        head, tail = re.escape(text[:3]), re.escape(text[-4:])
        self.elided = re.compile(
            f"{head}{_IN_KEY}{{0,40}}?{_GAP}{_IN_KEY}{{0,40}}|{_GAP}{_IN_KEY}{{0,12}}{tail}".encode()
        )

    def removed_from(self, data: bytes) -> bytes:
        return self._pattern.sub(REDACTED, data) if any(map(data.__contains__, self.signs)) else data


@functools.lru_cache(maxsize=4096)
def _secrets_in(
    keys: tuple[str, ...], headers: tuple[tuple[str, str], ...], urls: tuple[str, ...]
) -> list[_Secret]:
    credentials, others, named = set(keys), set[str](), list(headers)
    for parts in map(urlsplit, urls):
        pairs = (each.partition("=") for each in parts.query.split("&"))
        named += [(name, unquote(value or name)) for name, _, value in pairs if name != "api-version"]
        others.update(filter(_RANDOM.search, unquote(parts.path).split("/")))
    for name, value in named:
        (credentials if _CREDENTIAL_NAME.search(name) else others).update(_parts_of(value))
    found = {each: False for each in others if len(each) >= SHORTEST_SECRET}
    found |= dict.fromkeys(filter(_can_be_told, credentials), True)
    return [_Secret(each, found[each]) for each in sorted(found, key=len, reverse=True)]


def _parts_of(value: str) -> Iterator[str]:
    """A value without its scheme, each cookie in it, and the password inside Basic authentication."""
    scheme, _, rest = value.partition(" ")
    if scheme.lower() == "basic":
        with contextlib.suppress(ValueError):
            user, _, password = base64.b64decode(rest).decode().partition(":")
            yield password or user
    for word in re.split(r"[\s;,]+", rest if scheme.isalpha() and rest else value):
        yield re.sub(r"^[\w.-]+=(?=[^=])", "", word).strip('"')


def _can_be_told(key: str) -> bool:
    """Whether a key can be told from the other words of an error."""
    return len(key) >= SHORTEST_KEY or (len(key) > SHORTEST_KEY // 2 and not (key.isalpha() or key.isdigit()))


def _in_base64(secret: bytes) -> Iterator[str]:
    """The characters that depend on the secret alone, for each place at which it can start."""
    for offset in range(3):
        encoded = base64.b64encode(bytes(offset) + secret).decode()
        yield encoded[(offset * 8 + 5) // 6 : (offset + len(secret)) * 8 // 6]


def _spellings(character: str) -> str:
    """A pattern for it as it is, and escaped for JSON, a URL or HTML, once or more."""
    if character.isascii() and character.isalnum():
        return character
    code = ord(character)
    in_url = "".join(f"%(?:25)?{byte:02x}" for byte in character.encode())
    entity = rf"(?:&|\\u0026)(?:#0*{code}|#x0*{code:x}|{codepoint2name.get(code, 'apos')});"
    url_safe = {"+": "|[- ]", "/": "|_"}.get(character, "")
    escaped = rf"\\{{1,4}}u{code:04x}|{in_url}|{entity}"
    return rf"(?:(?i:{escaped})|\\{{0,7}}{re.escape(character)}{url_safe})"
