"""JSON keys that say what their value is."""

import functools
import re

from sluiceway.redaction.names.finder import lexicon
from sluiceway.redaction.rules.cued_names import NOT_NAMES, SURNAME
from sluiceway.redaction.rules.rule import HAN
from sluiceway.redaction.spans import BREAK, MAYBE_PERSON

LONGEST_VALUE = 300

_PEOPLE = (
    "customer|user|client|contact|person|people|patient|employee|recipient|receiver|sender|buyer|passenger"
    "|guest"
    "|holder|cardholder|owner|applicant|payee|payer|beneficiary|student|consignee|billing|shipping|profile"
)
_HANDLES = "(?:we_?chat|weixin|telegram|skype)_?(?:id|handle)|^we_?chat|^weixin|wxid|qq|微信号?"
# Each is matched against the end of a key in snake case, so `billingPhoneNumber` is a phone.
_KEYS = {
    "EMAIL": "e_?mail(?:_?address)?|邮箱|电子邮件",
    "PHONE": "(?:(?:tele|cell|mobile)?phone|mobile|tel|cell|fax|whatsapp|msisdn)(?:_?(?:number|num|no))?"
    "|contact_number|(?:电话|手机|座机)(?:号码?)?|联系方式",
    "CARD": "(?:card|cc|bank_account|account)_?(?:number|num|no)|(?:credit|debit|bank)_?card|bank_account"
    "|卡号|银行卡|银行账号",
    "IBAN": "iban",
    "IP": "ip(?:_?addr(?:ess)?)?",
    "SSN": "ssn|social_security(?:_(?:number|no))?",
    "CN_ID": "id_?(?:card|number|no)(?:_?(?:number|no))?|(?:national|resident|citizen)_id|身份证(?:号码?)?"
    "|证件号码?",
    "PASSPORT": "passport(?:_?(?:number|num|no|id))?|护照(?:号码?)?",
    "PLATE": "(?:licen[sc]e|number)_?plate|plate_?(?:number|no)|车牌(?:号码?)?",
    "BIRTH_DATE": "dob|date_of_birth|birth_?(?:date|day)|出生日期|出生年月|生日",
    "BANK_ACCOUNT": "routing_?(?:number|no)|sort_?code|收款账[号户]",
    "ID_NUMBER": "(?:drivers?|driving)_licen[cs]e(?:_(?:number|no))?|tax_?(?:id|number)|mrn|aadhaa?r"
    "|(?:nhs|insurance|medical_record)_(?:number|no)|驾驶证号?|社保号|医保卡?号"
    f"|{_HANDLES}",
    "SECRET": "password|passwd|passphrase|passcode|pwd|secret|(?:api|secret|access|private)_?key"
    "|authorization|cvv|cvc"
    "|(?:access|refresh|auth|api|id|session|bearer|admin)_?token|^token|^pin|密码|密钥",
    "ADDRESS": "(?<!mac_)(?<!server_)(?<!host_)(?<!wallet_)(?:address|addr)(?:_?line)?_?[12]?"
    "|street(?:_?[12]|_name)?"
    "|post(?:al)?_?code|zip_?code|地址|住址",
    "PERSON": f"(?:first|last|full|given|family|middle|maiden|sur|real|legal|nick"
    f"|(?!user)(?:{_PEOPLE}))_?name|user_name"
    "|cardholder|recipient|consignee|姓名|名字|收件人|收货人|联系人|寄件人|持卡人",
}
_TELLING = re.compile(
    rf"(?:^|(?<=[_{HAN}]))(?:{'|'.join(f'(?P<{kind}>{keys})' for kind, keys in _KEYS.items())})(?:e?s)?$"
)
_PERSONAL = re.compile(rf"(?:^|_)(?:{_PEOPLE}|author|member|客户|用户)s?(?:_(?:info|details|data))?$")
_IMPERSONAL = re.compile(
    r"(?:^|_)(?:product|item|function|tool|tool_call|model|agent|company|store|merchant|hotel|restaurant|city"
    r"|country|category|file|plan|skill|brand|artifact|content|schema|event|project|location|place)s?$"
)
_TAGS = re.compile(r"(?:^|_)(?:route|role|type|kind|status|state|tag|node|graph|next|provider|enum|id)s?$")
_WORD_BREAK = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|[ .-]+")

_TOKEN = re.compile(r"(?=.*[A-Za-z])[!-~]{16,}")
_HANDLE_KEY = re.compile(f"(?:{_HANDLES})$")
_HANDLE = re.compile(r"@?[\w.-]{5,32}", re.ASCII)
_DIGITS = re.compile(r"(?:\D*\d){4}")
_WORD = r"[A-ZÀ-Þ][^\W\d_]*(?:['’-][^\W\d_]+)?\.?"
_FULL_NAME = re.compile(rf"{_WORD}(?:,? (?:[a-z]{{2,3}} )?{_WORD}){{1,3}}|{SURNAME}[{HAN}]{{1,2}}")
_ONE_NAME = re.compile(rf"{_WORD}|[{HAN}·]{{2,8}}")
_NOT_A_NAME = re.compile(rf"(?i)\b(?:{NOT_NAMES})\b(?!\.)")
_NOT_A_STREET = re.compile(r"\w+://|0x|[\w.-]+:\d+$|[\w.:-]+[.:][a-z0-9]+$", re.ASCII)
_EMPTY = frozenset({"", "-", "n/a", "na", "none", "null", "unknown", "string", "true", "false", "无", "未知"})


def told_type(key: str, parent: str, value: str) -> str | None:
    """The type of PII that a value must be, given the key that it sits under and that key's parent.

    One word under `name` is MAYBE_PERSON: a person's if a telling key is near, and else a tool's.
    """
    kind, value = key_type(key[-64:], parent[-64:]), value.replace(BREAK, "")
    if kind is None or value.strip().lower() in _EMPTY:
        return None
    if kind == "SECRET":  # a bare `token` is as often a piece of a word
        return kind if key.lower() not in ("token", "tokens") or _TOKEN.fullmatch(value) else None
    if len(value) > LONGEST_VALUE:
        return None
    match kind:
        case "EMAIL":
            fits = "@" in value and " " not in value.strip()
        case "ADDRESS":
            fits = not _NOT_A_STREET.match(value)
        case "PERSON":
            fits = len(value) <= 80 and not _NOT_A_NAME.fullmatch(value)
        case "PERSON?":
            if _NOT_A_NAME.search(value):
                return None
            if _FULL_NAME.fullmatch(value):
                return "PERSON" if lexicon().may_be_full_name(value.split()) else MAYBE_PERSON
            fits = bool(_ONE_NAME.fullmatch(value))
        case "ID_NUMBER" if _HANDLE_KEY.search(_snake_case(key[-64:])):
            fits = bool(_HANDLE.fullmatch(value)) and not lexicon().is_plain(value)
        case "PLATE":
            fits = len(value) <= 16
        case _:
            fits = len(value) <= 48 and kind != "IP" and bool(_DIGITS.match(value))
    return kind if fits else None


def names_a_thing(key: str, parent: str, value: str) -> bool:
    """Whether a short value is the name of an agent, a model, a product or a place, and so no person's."""
    if len(value) > 40 or value.count(" ") > 2:
        return False
    key = _snake_case(key[-64:]).removesuffix("_name")
    if key == "name":
        return (value.isascii() and value.islower()) or bool(_IMPERSONAL.search(_snake_case(parent[-64:])))
    return key != "content" and bool(_IMPERSONAL.search(key) or _TAGS.search(key))


@functools.lru_cache(maxsize=4096)
def key_type(key: str, parent: str) -> str | None:
    key, parent = _snake_case(key.replace(BREAK, "")), _snake_case(parent.replace(BREAK, ""))
    if told := _TELLING.search(key):
        return told.lastgroup
    outer = told.lastgroup if (told := _TELLING.search(parent)) else None
    if key in ("name", "names"):
        if outer in ("PERSON", "ADDRESS") or _PERSONAL.search(parent):
            return "PERSON"
        return None if _IMPERSONAL.search(parent) else MAYBE_PERSON
    if parent == "name" and key in ("first", "middle", "last", "given", "family"):
        return "PERSON"
    if key in ("number", "value", "line1", "line2", "line_1", "line_2", "zip", "detail"):
        return "CARD" if parent == "card" else outer
    return MAYBE_PERSON if _PERSONAL.fullmatch(key) else None


def _snake_case(key: str) -> str:
    return _WORD_BREAK.sub("_", key).lower()
