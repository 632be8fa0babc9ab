"""Dates of birth, bank accounts and other personal numbers and ids, which only a cue tells from any other."""

from sluiceway.redaction.rules.rule import END, WORD, Rule, digits

_FILLER = r"(?:[ _-]?(?:number|num|no\.?|#)|号码?|號碼?)?"
_IS = (
    r"""(?: \([^()\n\0]{1,16}\))?(?:['’]s| is| was| are| to| should be|[是为為]|改[成为])?[ :：=#*"'-]{0,6}"""
)

_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
_DAY = "[0-3]?[0-9](?:st|nd|rd|th)?"
_YEAR = "(?:19|20)[0-9]{2}"
_DATE = (
    rf"(?:[0-9]{{1,4}}[-/. ][0-9]{{1,2}}[-/. ][0-9]{{1,4}}|{_YEAR}[01][0-9][0-3][0-9]|[0-3][0-9]{{3}}{_YEAR}"
    rf"|(?:{_DAY}(?: of |[ -])?{_MONTH}|{_MONTH} (?:the )?{_DAY})(?:,?[ -]?(?:{_YEAR}|'?[0-9]{{2}}))?"
    r"|(?:[0-9]{2,4} ?年 ?)?[0-9]{1,2} ?月 ?[0-9]{1,2}(?: ?[日号號])?|[0-9]{2,4}年[0-9]{1,2}月)(?![0-9])"
)
_BORN = r"date[ _]of[ _]birth|birth[ _]?(?:date|day)|d\.?o\.?b\.?|b-?day|born|出生(?:日期|年月日?)?|生日|生于"
BIRTH_DATE = Rule(
    "BIRTH_DATE",
    rf"(?i)(?:{_BORN})\D{{0,40}}\d|\d[日号月]?出?生",
    (
        rf"(?i){WORD}(?:{_BORN}){_IS}(?:(?:on|in) (?:the )?|于|在)?\K{_DATE}",
        rf"(?i)(?<![0-9])(?=[0-9]){_DATE}(?=出生|生[的人，。])",
    ),
    reach=80,
    clues=(rf"(?i)(?:^|[^a-z])(?:{_BORN})|\d[日号月]?出?生",),
)

_GROUPS = r"[0-9]++(?:[ .-][0-9]{2,}+){0,6}(?:-[0-9](?![0-9]))?"
_NOT_AN_AMOUNT = r"(?![,.][0-9]|[元块]| ?(?i:dollars|usd|euros?|pounds))"
_BANK = (
    r"(?:bank|checking|savings|current) acc(?:oun)?t|(?:account|acct?\.?|a/c)[ _]?(?:number|num|no\b|#)"
    "|acct|a/c|routing|aba|sort[ _]code|bsb|transit number|clabe"
    "|(?:银行|銀行|收款|对公|退款|公积金|支付宝)[账帐賬帳][户号戶號]"
)
BANK_ACCOUNT = Rule(
    "BANK_ACCOUNT",
    rf"(?i)(?:{_BANK})\D{{0,40}}\d(?:[ .-]?\d){{5}}",
    (rf"(?i){WORD}(?:{_BANK}){_FILLER}{_IS}\K{_GROUPS}{END}{_NOT_AN_AMOUNT}",),
    check=lambda text: 6 <= len(digits(text)) <= 26,
    reach=100,
    clues=(f"(?i){_BANK}", r"\d(?:[ .-]?\d){5}"),
)

_DOCUMENT = (
    r"driv(?:er['’]?s?|ing)[ _]licen[cs]e|national[ _](?:id|insurance|identity)|id[ _]card|identity[ _]card"
    "|social insurance|tax(?:payer)?[ _](?:id|file)|medical[ _]record|medicare|medicaid|green card"
    "|(?:licen[cs]e|id|ni|tax|insurance|policy|member(?:ship)?|patient|student|employee|frequent flyer)"
    r"[ _](?:number|no\b)|(?:member|patient|insurance|student|emirates) id"
    r"|(?:nhs|nino|mrn|itin|tin|sin|tfn|cpf|curp|dni|nie|nric|hkid|bsn|pesel|aadhaa?r|pan)\b"
    "|驾驶证|駕駛證|驾照|社保卡?|医保卡?|健保卡|病历号|住院号|保单号|学号|军官证|居住证|台胞证|回乡证|纳税人识别号|qq"
)
_CODE = (
    r"(?:[A-Z]{2}(?: [0-9]{2}){3} [A-D]|(?:[A-Za-z]{1,6}-?)?[0-9][A-Za-z0-9]*+"
    r"(?:(?:[.-][A-Z]{0,3}| )[0-9][A-Z0-9]*+){0,5}(?:\([0-9A]\))?)"
)
ID_NUMBER = Rule(
    "ID_NUMBER",
    rf"(?i)(?:{_DOCUMENT}).{{0,40}}\d\d",
    (
        rf"(?i:{WORD}(?<!(?:order|ticket|transaction|product|software) )(?:{_DOCUMENT}){_FILLER}{_IS})"
        rf"\K(?![0-9]{{4}}-[0-9]{{2}}-[0-9]{{2}}{END}){_CODE}{END}(?!@){_NOT_AN_AMOUNT}",
    ),
    check=lambda text: 4 <= len(digits(text)) <= 24 and len(text) >= 6,
    reach=100,
    clues=(rf"(?i)(?:^|[^a-z])(?:{_DOCUMENT})", r"\d(?:[ .-]?\d){3}"),
)

_WECHAT = "微信|[v薇威]信|we ?chat|weixin|vx|wx"
_MESSENGER = (
    f"{_WECHAT}|telegram|skype|kakao(?:talk)?|discord|snapchat|instagram|抖音|快手|小红书|钉钉|旺旺|微博"
)
_HANDLE = r"[A-Za-z_][A-Za-z0-9_-]{4,31}+(?:\.[a-z0-9_]{1,20}+)?(?![A-Za-z0-9@(=/]|[.:][A-Za-z0-9/])"
_HAS_A_DIGIT = "(?=[A-Za-z_.-]{1,31}[0-9])"
_NOT_A_HANDLE = (
    "(?!(?:open|union|app|mch)_?id|(?:access|refresh)_|iphone|ipad|android|windows|macos|harmony|oauth|jsapi"
    "|string|required|optional|undefined|unknown)"
)
HANDLE = Rule(
    "ID_NUMBER",
    rf"(?i)(?:{_MESSENGER}).{{0,16}}[a-z0-9_-]{{5}}",
    (
        rf"(?i){WORD}wxid_[a-z0-9_-]{{6,32}}+",
        # Where the cue is plain, an id may be all letters. "My WeChat id is wrong" gives none.
        rf"(?i)(?:{WORD}(?:{_MESSENGER})(?: ?(?:[账帐]?[号號]码?|id(?=[:：是为])) ?[是为為就叫]{{0,2}}"
        rf"""| (?:id|handle|username)(?: is(?= @| {_HAS_A_DIGIT}| [a-z]+_)|(?=:| @| {_HAS_A_DIGIT})))"""
        rf"""|微信 ?[:：是]|[加我的他她]微信)[ :：="'@]{{0,4}}"""
        rf"\K{_NOT_A_HANDLE}(?:{_HANDLE}|(?<=[号號].{{0,4}})[0-9]{{6,16}}{END})",
        rf"(?i){WORD}(?:{_MESSENGER})(?![a-z_-])(?: me)?(?: at)?{_IS}@?\K{_NOT_A_HANDLE}"
        rf"(?:{_HAS_A_DIGIT}|(?<=@)|(?<=微信.{{0,2}})(?=[a-z]+_))(?!v[0-9]){_HANDLE}",
    ),
    clues=(rf"(?i)(?:^|[^a-z])(?:{_MESSENGER})",),
)

# A shop's name alone is no cue, since an order's or a parcel's number follows it as often.
_SHOP_LOGIN = (
    "(?:支付宝|淘宝|天猫|京东|拼多多|闲鱼)的?(?:[账帐][号户]|会员名|用户名)|支付宝号|淘宝号|的支付宝"
)
SHOP_LOGIN = Rule(
    "ID_NUMBER",
    rf"(?:{_SHOP_LOGIN})[^A-Za-z_]{{0,8}}[A-Za-z_]",
    (rf"(?i)(?:{_SHOP_LOGIN}){_IS}\K{_NOT_A_HANDLE}{_HANDLE}",),
    clues=(_SHOP_LOGIN,),
)

RULES = (BIRTH_DATE, BANK_ACCOUNT, ID_NUMBER, HANDLE, SHOP_LOGIN)
