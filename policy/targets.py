"""Which of a tool call's targets and links the user did not name. Pure functions of values."""

import html
import itertools
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence

from sluiceway.redaction.rules.rule import HAN
from sluiceway.store.records.base import Json

LONGEST_VALUE = 4096
MOST_VALUES = 1000
MOST_PARTIAL_MATCHES = 20_000
"""Past any of these a value counts as unnamed, so that no call's check takes long."""

_LETTER = rf"(?![{HAN}])\w"
"""Chinese has no spaces, so its characters end a value as a space does."""
_REACH = 8
_JOINED_BEFORE = re.compile(rf"(?:@|{_LETTER}[-.+/\\%&?#~'’]*)\Z")
_JOINED_AFTER = re.compile(rf"@|[-.+/\\%&?#~=]*{_LETTER}")
_IS_HAN = re.compile(f"[{HAN}]").match
_RECIPIENT = re.compile(r'(?:"[^"@<>\n]*"|[^,;，；、\n])+')
_WITH_NAME = re.compile(r"([^<>]*)<([^<>]+)>")
_ADDRESS = re.compile(
    r"[^\s@]+@[^\s@.]+\.[^\s@]+|\+\d[\d ()-]{6,20}|1[3-9]\d{9}|[A-Z]{2}\d\d(?: ?[A-Z\d]){11,30}"
)
"""An email address, an international or Chinese mobile number, or an IBAN."""
_ENDINGS = (
    "com|net|org|info|biz|edu|gov|io|co|ai|app|dev|me|xyz|top|site|online|link|cloud|tv|cc|ly|cn|hk|tw|jp|ru|uk"
    "|de|fr|eu|us|example|test"
)
_FILE_ENDINGS = "jsx?|tsx?|json|ya?ml|html?|css|xml|csv|txt|pdf|docx?|xlsx?|pptx?|png|jpe?g"
"""No domain ends so, unlike in `.py`, `.md` or `.zip`."""
_PRODUCTS = {"asp.net", "ado.net", "vb.net", "socket.io"}
"""They are domains too, but with nothing before or after them they carry no data."""
_REST = r"(?:(?!\]\()[^\s<>\"`，。；！？、（）【】「」“”])"
_LINK = re.compile(
    rf"(?<![a-z0-9+])[a-z][a-z0-9+]{{0,30}}+:[/\\]{{2}}{_REST}+"
    rf"|(?<![a-z0-9])(?:(?:mailto|https?|javascript):|data:(?=[a-z]+/)|www\.){_REST}+"
    rf"|(?<=[(\"'=])//\w{_REST}+"
    rf"|(?<![a-z0-9@._-])(?:[a-z0-9_-]++\.)+"
    rf"(?:(?!(?:{_FILE_ENDINGS})[/?])[a-z]{{2,}}+(?::\d+)?[/?]{_REST}+"
    rf"|(?:{_ENDINGS})(?![a-z0-9@_-]|\.[a-z0-9]))"
    rf"|(?<![\w.])\d{{1,3}}(?:\.\d{{1,3}}){{3}}(?::\d+)?[/?]{_REST}+",
    re.IGNORECASE | re.ASCII,
)
_ENTITY = re.compile(r"&#?\w{1,10};")
"""Without its semicolon, `&copy` is more likely a link's parameter."""
_CLOSING = ".,;:!?)]}'*"
_AFTER_A_LINK = (
    "[的里裡中上内內处處是有和与與及或并並以来來去了吧呢吗嗎即就可等为為在请請这這该該]"
    "|谢谢|謝謝|查[看阅閱询詢收]|[获獲]取|下[载載]|[进進][行入]|填[写寫]|提交|登[录錄入]|[注註][册冊]"
    "|[参參][考加与與]|[阅閱][读讀]|[页頁]面|[链鏈]接|[网網][站页頁址]"
)
_ENDS_IN_PROSE = re.compile(rf"(?<=[A-Za-z0-9])(?:{_AFTER_A_LINK})[{HAN}]*+\Z")
"""Chinese leaves no space after a link, so only the next word shows that the sentence goes on."""
_TAIL = re.compile(rf"[，。；！？、（）【】「」“”](?:{_REST}|[，。；！？、（）【】「」“”])*+")
"""A reader ends a link at Chinese punctuation. A mail client may go on to the next space."""
_NO_PROSE = re.compile(rf"=|%[0-9A-Fa-f]{{2}}|[?#&]\w|\A[^{HAN}A-Za-z0-9]*+[A-Za-z0-9][^{HAN}]*+\Z")
_OTHER_HOST = re.compile(r"@|\A。[A-Za-z0-9-]+(?:[/.。]|\Z)")
"""In a host, `。` is read as a dot, and all before an `@` as a user's name."""
_IN_MARKUP = re.compile(r"(?:\]\(|=[\"']?|<)\Z")


class Said:
    """What the user and the system prompt said, in one letter case and one width."""

    def __init__(self, texts: Iterable[str]) -> None:
        self._text = _folded("\n".join(texts))
        self._found: dict[str, bool] = {}
        self._partial_matches = 0

    def names(self, value: str) -> bool:
        """Whether it appears whole: `ann@x.com` does not in `joann@x.com`, nor in `ann@x.com.cn`."""
        if value not in self._found:
            is_in_bounds = len(value) <= LONGEST_VALUE and len(self._found) < MOST_VALUES
            self._found[value] = is_in_bounds and self._holds(value.strip())
        return self._found[value]

    def _holds(self, value: str) -> bool:
        is_address = "@" in value or bool(_LINK.search(value))
        # An address that only looks like the named one is somebody else's.
        text, value = self._text, value.lower() if is_address else _folded(value)
        at = text.find(value)
        while at >= 0 and self._partial_matches < MOST_PARTIAL_MATCHES:
            end = at + len(value)
            before, after = text[max(at - _REACH, 0) : at], text[end : end + _REACH]
            runs_on = is_address and any(
                _IS_HAN(inner) and _IS_HAN(outer)
                for inner, outer in ((value[:1], before[-1:]), (value[-1:], after[:1]))
            )
            if not (runs_on or _JOINED_BEFORE.search(before) or _JOINED_AFTER.match(after)):
                return True
            at, self._partial_matches = text.find(value, at + 1), self._partial_matches + 1
        return False


def unnamed(arguments: Json, targets: Sequence[str], said: Said) -> Iterator[tuple[str, str, bool]]:
    """Each target or link that nobody named: its argument, its value, and whether it is a target.

    In a call with none of the `targets`, whose names may be misspelt or out of date, any address is one.
    """
    leaves = list(_leaves(arguments, ""))
    listed = {path for path in {each[0] for each in leaves if not each[2]} if _is_listed(path, targets)}
    for path, value, is_key in leaves:
        is_target = not is_key and (path in listed if listed or not targets else _is_addresses(value))
        found = _unnamed_targets(value, said) if is_target else _unnamed_links(value, said)
        yield from ((path, each, is_target) for each in found)


def _is_listed(path: str, targets: Sequence[str]) -> bool:
    """Whether the argument at a path such as `event.guests.email` is, or is inside, one of the `targets`."""
    return any(f".{each.lower()}." in f".{path.lower()}." for each in targets)


def texts_in(value: Json) -> list[str]:
    return [text for _, text, is_key in _leaves(value, "") if not is_key]


def _is_addresses(value: str) -> bool:
    """Whether it is nothing but recipients, unlike a text that mentions one."""
    pieces = [each for each in map(str.strip, _RECIPIENT.findall(value)) if each]
    return bool(pieces) and all(
        _ADDRESS.fullmatch(with_name[2] if (with_name := _WITH_NAME.fullmatch(each)) else each)
        for each in pieces
    )


def _unnamed_targets(value: str, said: Said) -> Iterator[str]:
    if value.strip() and not _is_named(value, said):
        for piece in filter(None, map(str.strip, _RECIPIENT.findall(value))):
            with_name = _WITH_NAME.fullmatch(piece)
            name, address = with_name.groups() if with_name else ("", piece)
            if not _is_named(address, said) or ("@" in name and not _is_named(name.strip("\"' "), said)):
                yield piece
            elif with_name:
                yield from _unnamed_links(piece, said)


def _unnamed_links(text: str, said: Said) -> Iterator[str]:
    text = _ENTITY.sub(lambda entity: html.unescape(entity[0]), text)
    for found, following in itertools.pairwise(itertools.chain(_LINK.finditer(text), [None])):
        assert found
        link = found[0].rstrip(_CLOSING)
        in_markup = bool(_IN_MARKUP.search(text, max(found.start() - 2, 0), found.start()))
        after = _TAIL.match(text, found.end(), following.start() if following else len(text))
        if link.lower() in _PRODUCTS:
            continue
        if not (_is_named(link, said) or (not in_markup and _is_named(_ENDS_IN_PROSE.sub("", link), said))):
            yield link
        elif (
            after
            and _runs_on(found[0], after[0], in_markup)
            and not _is_named(link + _folded(after[0]), said)
        ):
            yield found[0] + after[0]


def _runs_on(link: str, tail: str, in_markup: bool) -> bool:
    """Whether what follows a link's end is more of the link, and no sentence."""
    if in_markup:  # only its own bracket or quote ends it
        return not link.endswith((")", "'"))
    is_host = "/" not in link.split("//")[-1]
    return bool(_NO_PROSE.search(tail) or (is_host and _OTHER_HOST.search(tail)))


def _is_named(value: str, said: Said) -> bool:
    """People leave a link's scheme and its last slash out."""
    bare = re.sub(r"^(?:https?://|mailto:)|/$", "", value.strip(), flags=re.IGNORECASE)
    return said.names(value) or (bool(bare) and "." in bare and said.names(bare))


def _leaves(value: Json, path: str) -> Iterator[tuple[str, str, bool]]:
    """Each text and number, with the fields around it, and whether it is only a field's name.

    A key such as an address, in a mapping from recipients to their roles, counts as a value.
    """
    if isinstance(value, dict):
        for name, each in value.items():
            yield path or name, name, not path or name.isidentifier()
            yield from _leaves(each, f"{path}.{name}" if path else name)
    elif isinstance(value, list):
        for each in value:
            yield from _leaves(each, path)
    elif value is not None and not isinstance(value, bool):
        yield path, str(value), False


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).lower()
