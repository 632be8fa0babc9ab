"""API keys, tokens and passwords."""

import re

from sluiceway.redaction.rules.rule import ASSIGN, EDGE, START, WORD, Rule

_KEY = "[A-Za-z0-9_-]"
_PREFIXED = (
    rf"(?:sk|pk|rk|xai|gsk|hf|npm|pplx|whsec|glpat|github_pat|gh[pousr]|xox[abeprs]|xapp|pypi|sw|swk"
    rf"|swt|sws1)[_-]{_KEY}{{16}}"
    r"|sk-[A-Za-z-]{0,15}[0-9][A-Za-z0-9-]{2}"
    rf"|(?:AKIA|ASIA|LTAI|AKID)[A-Za-z0-9]{{12}}|AIza{_KEY}{{30}}|ya29\.{_KEY}{{20}}|SG\.{_KEY}{{20}}"
    rf"|eyJ{_KEY}{{14}}"
)
_WORDS = re.compile(r"[a-z]{1,15}(?:[_.-][a-z]{1,15})*")
_CODE = re.compile(r"[A-Za-z_.]+[(\[].*|(?:self|os|args|config|settings)\..*|[$<{%*\[].*|[A-Z]+(?:_[A-Z]+)+")
_NOT_VALUES = frozenset({"none", "null", "true", "false", "str", "string", "required", "password", "bearer"})

PREFIXED = Rule(
    "SECRET",
    rf"{EDGE}(?:{_PREFIXED})",
    (rf"{START}(?:{_PREFIXED})(?:\.?{_KEY}++)*+={{0,2}}",),
    check=lambda text: text.startswith("sk-") or not _WORDS.fullmatch(text),
)
PRIVATE_KEY = Rule(
    "SECRET",
    "-----BEGIN [A-Z ]*PRIVATE KEY",
    (
        r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY[A-Z ]{0,6}-----(?:[\sA-Za-z0-9+/=:,]++|-(?!-))*+"
        r"(?:-++(?:[A-Z ]++-*+)?)?",
    ),
)
CREDENTIALS = Rule(
    "SECRET",
    r"(?i:bearer) [A-Za-z0-9._~+/-]{12}|(?i:authorization)\W{1,6}(?i:basic) |://[^\s/:@]*:[^\s/@]+@",
    (
        rf"(?i:{WORD}bearer) \K(?![a-z]++(?![0-9A-Z._-]))[A-Za-z0-9._~+/-]{{12,}}+=*",
        rf"(?i:authorization{ASSIGN}basic) \K[A-Za-z0-9+/]{{8,}}+=*",
        r"://[^\s/:@]{0,64}:\K[^\s/@]{1,128}(?=@)",
    ),
    reach=200,
)

_PASSWORD = "password|passwd|passphrase|passcode|pwd|密码|口令"
_TOKEN = "api[ _-]?key|(?:access|secret|private|app)[ _-]?key|secret|token|密钥|令牌"
_SAID = "(?: is:? |[是为][:： ]?| ?)"
# Printable ASCII, but for what ends a value: spaces, quotes, `,` and `;`, and a URL's next parameter.
_VALUE = r"(?:[!#-%(-+\--:<-~]|&(?![\w.-]{1,30}=))"
LABELLED = Rule(
    "SECRET",
    rf"(?i)(?:{_PASSWORD})(?:{ASSIGN}[!-~]{{3}}|{_SAID}[!-~]{{0,40}}\d)"
    rf"|(?:{_TOKEN})(?:{ASSIGN}| |[是为][:： ]?| is:? )(?:[A-Za-z_-]{{0,40}}\d|[A-Za-z0-9_+/-]{{16}})"
    rf"|(?:密钥|令牌)[!-~]{{8}}"
    r"|(?:(?:cvv|cvc)2?|\bpin(?: code| number)?)\W{1,4}(?:is )?\d{3}",
    (
        rf"""(?i:{_PASSWORD}){ASSIGN}\K(?:(?<=["'])[^"'\n\0]{{3,64}}(?=["'])|{_VALUE}{{3,}}+)""",
        rf"(?i:{_PASSWORD}){_SAID}\K(?<![A-Za-z])(?={_VALUE}{{0,40}}[0-9]){_VALUE}{{4,}}(?<![.?])",
        rf"(?i:{_TOKEN})(?:{ASSIGN}|{_SAID}(?<![A-Za-z]))\K"
        rf"(?=[A-Za-z_-]{{0,40}}[0-9]|(?<=[:=] ?.?)[A-Za-z0-9_+/-]{{16}})"
        rf"(?![0-9.]++(?![A-Za-z_-]))[A-Za-z0-9_.+/=-]{{8,}}(?<!\.)",
        r"(?i:cvv|cvc)2?\W{1,4}(?:is )?\K[0-9]{3,4}(?![0-9])",
        rf"{WORD}(?i:pin(?: code| number)?)\W{{1,4}}(?:is )?\K[0-9]{{4,8}}(?![0-9])",
    ),
    check=lambda text: text.lower() not in _NOT_VALUES and not _CODE.fullmatch(text),
    reach=100,
    clues=(f"(?i){_PASSWORD}|{_TOKEN}|cvv|cvc|pin",),
)

RULES = (PREFIXED, PRIVATE_KEY, CREDENTIALS, LABELLED)
