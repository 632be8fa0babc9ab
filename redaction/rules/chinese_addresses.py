"""Chinese street addresses. Nothing marks where one begins, so it runs back to the nearest function word."""

import re

from sluiceway.redaction.rules.rule import ASSIGN, HAN, Rule

_FUNCTION_WORDS = "在是到去的了给从于往至我你您他她它请吗呢吧啊这那把被让址寄送住找离跟或有也就都还想要帮查"
_PLACE = rf"(?:(?![{_FUNCTION_WORDS}])[{HAN}]|(?<=[成首丰])都|(?<=市)于|(?<=[酒网])吧)"
_NUMERAL = "[0-9一二三四五六七八九十百零]"
_NUMBER = rf"[甲乙丙丁临副]?[A-Za-z]?{_NUMERAL}{{1,5}}(?:-[0-9]{{1,4}})?"
_ROAD = "路|街|大道|巷|弄|胡同|里|条|村|道|段|桥|沿|屯|庄|营|门|店"
_ESTATE = "小区|花园|家园|公寓|大厦|广场|中心|新村|社区|新城|苑|园|城|湾|府"
_PART = "号楼|号院|号|號|弄|栋|幢|座|塔|单元|层|楼|室|区|期|房|组|队"
_SIDE = "[东西南北]{1,2}(?:侧|门|口|角|[0-9]{1,4}米)|对面|旁边?|附近|院?内|底商|首层|交叉口"
_NOTE = r"(?: ?[(（][^()（）\n\0]{1,40}[)）])?"
_TAIL = (
    rf"(?: ?(?:{_PLACE}|[A-Za-z]){{0,14}}?(?:(?:{_NUMBER}|[A-Z]) ?(?:{_PART})(?!线)|{_ESTATE}|{_SIDE}|馆"
    rf"|酒店|饭店|大学|商场)){{0,7}}"
    rf"(?:(?<={_PART}) ?[A-Z]?[0-9]{{1,4}}(?:-[0-9]{{1,4}}){{0,2}}(?![0-9元点月年个])(?!-[0-9]))?{_NOTE}"
)
_LEAD = rf"(?=[{HAN}])(?<!{_PLACE})(?:{_PLACE}{{2,8}}[省市区县镇] ){{0,3}}"

NUMBERED = Rule(
    "ADDRESS",
    rf"(?:{_ROAD}) ?{_NUMBER} ?[号號弄]"
    rf"|(?:{_ESTATE})[东西南北]?(?:{_NUMBER}|[A-Z])(?:号|栋|幢|座|单元|区|期)",
    (
        rf"(?:{_LEAD}{_PLACE}{{1,40}}|(?=[{HAN}])(?<={_PLACE}{{40}}){_PLACE}{{2,20}})(?:[0-9]{{1,2}})?"
        rf"(?:(?:{_ROAD})(?<![哪家这那心]里|知道|[专门酒饭商网]店|部门|出门|短路|走路"
        rf"|链路) ?{_NUMBER} ?[号號弄](?![线机位码])"
        rf"|(?:{_ESTATE})[东西南北]?(?:(?:{_NUMBER}|[A-Z])[区期])?(?:{_NUMBER}|[A-Z])"
        rf"(?:号楼|号|栋|幢|座|单元)(?!线)){_TAIL}",
    ),
    reach=100,
)

# Homes and offices are often given with no street: an estate and a flat, a tower and a floor, or a dormitory.
_HOMES = "小区|花园|家园|公寓|新村|苑"
_FLAT = r"[0-9]{1,3}(?:[-#][0-9]{1,2})?[-#][0-9]{3,4}"
_INDOORS = (
    rf"(?:{_HOMES}) ?{_FLAT}|大厦[东西南北A-Z][塔楼座]{_NUMERAL}{{1,3}}[楼层]"
    rf"|[园苑区]{_NUMERAL}{{1,3}}号?宿?舍[0-9]{{3,4}}"
)
INDOORS = Rule(
    "ADDRESS",
    _INDOORS,
    (rf"{_LEAD}{_PLACE}{{1,40}}(?:{_INDOORS})(?![0-9元块米平㎡万]|[-.][0-9]){_TAIL}室?",),
    reach=100,
)

_STREET_LEVEL = "路|街道|街|大道|胡同|巷|村|小区|大厦"
DIVISIONS = Rule(
    "ADDRESS",
    rf"[市区县][{HAN}]{{1,10}}[区县镇乡][{HAN}]{{1,14}}(?:{_STREET_LEVEL})"
    rf"|(?:京|海|市)[{HAN}]{{1,3}}区[{HAN}]{{1,14}}(?:{_STREET_LEVEL})",
    (
        rf"{_LEAD}{_PLACE}{{0,16}}(?:[市区县]{_PLACE}{{1,10}}[区县镇乡]|(?:北京|上海){_PLACE}{{2,3}}区)"
        rf"{_PLACE}{{1,14}}(?:{_STREET_LEVEL})(?<!铁路|公路|线路|道路|农村){_TAIL}",
    ),
    reach=100,
    clues=(
        "[区县镇乡]",
        _STREET_LEVEL,
    ),
)

_CUE = (
    rf"(?:地址|住址)(?:{ASSIGN}|(?:就?是在|就?在|就?是|为|位于|改[成为到]|[换写]成)[:：，]? ?| ?)"
    "|家住|住在|寄到|寄往|寄至|送到|送至|送往|发到|发往"
)
_LOOKS_LIKE_ONE = re.compile(
    rf".[路街巷弄村镇乡屯]|大道|胡同|{_NUMERAL}(?:号|栋|幢|单元|层|楼|室)|小区|公寓|大厦|花园|家园"
    rf"|[省市].+[区县]"
)
_LOOKS_LIKE_A_PLACE = re.compile(rf"[区县市桥站园门]|{_ESTATE}|{_SIDE}")
_ASKS = re.compile("哪|什么|多少|[吗呢]$|怎么|错|不对|一下|告诉|[和及与]电话")
_CLAUSE = (
    rf"(?:(?!电话|手机|邮编|联系|收件|收货|谢谢|周边|然后|[的了请您你我]|(?<![酒网])吧"
    rf"|[0-9]{{7}})[{HAN}A-Za-z0-9#·/-]|(?<=[省市区县镇路街号]) (?=[{HAN}0-9]))"
)
_BODY = rf"\K(?=[{HAN}0-9]){_CLAUSE}{{3,60}}+(?:[(（][^()（）\n\0]{{1,40}}[)）]{_CLAUSE}{{0,20}}+)?"
_LOCATED = (
    r"(?<!(?i:ip|mac|url|web|api)\s?地址.{0,3}|(?:邮箱|邮件|网站|网页|链接|下载|接口|服务器)地址.{0,3})"
)
CUED = Rule(
    "ADDRESS",
    rf"(?:{_CUE})[^\n，。？]{{0,60}}(?:[路街巷弄村镇乡屯号栋幢层楼室区县]|大道|胡同|单元|公寓|大厦|园)",
    (rf"(?>{_CUE}){_LOCATED}{_BODY}",),
    check=lambda text: bool(_LOOKS_LIKE_ONE.search(text)) and not _ASKS.search(text),
    reach=120,
    clues=(_CUE,),
)
# After "the address is", a landmark will do.
STATED = Rule(
    "ADDRESS",
    rf"(?:地址|住址)(?:{ASSIGN}|就?[是在为]|位于)[^哪什多？]{{3}}",
    (rf"(?:地址|住址)(?>{ASSIGN}|(?:就?是在|就?[是在为]|位于)[:：，]? ?){_LOCATED}{_BODY}",),
    check=lambda text: bool(_LOOKS_LIKE_A_PLACE.search(text)) and not _ASKS.search(text),
    reach=120,
    clues=("地址|住址",),
)

RULES = (NUMBERED, INDOORS, DIVISIONS, CUED, STATED)
