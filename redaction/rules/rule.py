"""The shape of a rule, and the pieces of pattern that several share."""

from collections.abc import Callable
from dataclasses import dataclass

from sluiceway.redaction.spans import BREAK


@dataclass(frozen=True, eq=False)
class Rule:
    type: str
    trigger: str
    """RE2. It must match within `reach` characters of whatever the patterns match, and seldom elsewhere."""
    patterns: tuple[str, ...]
    r"""In Presidio's syntax, where `\K` drops the cue before it from the match."""
    check: Callable[[str], bool] | None = None
    stock: str | None = None
    """The Presidio recogniser whose validation applies. With no patterns, its own are used."""
    reach: int = 64
    clues: tuple[str, ...] = ()
    """RE2, all of which match wherever the trigger does. A trigger with a gap such as `.{0,20}` needs them:
    the rules share automata, whose states such gaps would multiply. The trigger then runs on its own."""


HAN = "\u4e00-\u9fff"
# `\b` sees no edge between a digit and a Chinese character, and sees one inside a decimal number.
START = r"(?<![0-9A-Za-z])(?<![0-9]\.)"
END = r"(?![0-9A-Za-z]|\.[0-9])"
EDGE = r"(?:^|[^0-9A-Za-z])"
"""START, as nearly as a trigger can say it."""
_WHOLE_WORD = r"(?![a-f]+[0-9])(?:[A-Z]?[a-z]{2,20}|SSN|TEL|PHONE|CARD|CC|IP|ID)"
NUMBER_START = rf"(?:{START}|(?<=(?<![0-9A-Za-z]){_WHOLE_WORD}))"
"""START, or hard against a word, as in `card4111…`. Capitals and hexadecimal letters begin an id."""
NUMBER_END = rf"(?:{END}|(?=[A-Za-z]?[a-z]{{2}})(?![0-9a-f]++(?![g-z])))"
SIX_DIGITS = r"\d(?:[ ().-]{0,2}\d){5}"
WORD = r"(?<![A-Za-z])"
ASSIGN = r"""["']?\*{0,2} ?[:=：]\*{0,2} {0,3}["']?"""
"""What stands between a label and its value in a form, a log line, YAML or a fragment of JSON."""
URL_USER = r"://[\w.%+~$={}<>!*-]{0,64}+(?:@[A-Za-z0-9.-]{1,64}+)?:"
"""What comes before the password in a URL. The user may be an email address."""
URL_PASSWORD = (
    r"""(?![0-9]{2,5}(?:[,;|"')>]|\?\w+=|[^!-~]))"""  # a port, and then other text
    r"""[^\s/@\0]{1,128}(?:@[!#-&*+\-.0-9=A-Z^_a-z~]{0,64}){0,3}"""
)
NOT_A_REFERENCE = (
    r"(?<!(?i:(?:order|invoice|tracking|ticket|transaction|reference|serial|imei)[ _]?(?:#|no\.?|number|id)"
    r"(?: is)?|order|invoice|(?:imei|(?<![a-z])(?:sku|ean|upc|gtin|isbn)(?:-?1[034])?|bar ?code"
    r"|(?:sku|product|item|part|model)[ _]?(?:#|no\.?|number|id|code))(?: is)?"
    rf"""|条形?码|商品编码|型号|单号|订单|流水号|编号|货号|单号码)[是为 :：#="'{BREAK}]{{0,4}})"""
)


def digits(text: str) -> str:
    return "".join(filter(str.isdigit, text))
