"""In each case, «» marks exactly what must be masked."""

import json
import random
import re

import pytest

from sluiceway.redaction.detector import RULES, Detector
from sluiceway.redaction.files import masked_file, spans_in
from sluiceway.redaction.recognizers import recognizer
from sluiceway.redaction.settings import OwnPattern, PiiSettings
from sluiceway.redaction.spans import merged
from sluiceway.redaction.view import View

DEFAULT, RULES_ALONE = Detector(PiiSettings()), Detector(PiiSettings(), names=False)
FOUND = {
    "EMAIL": [
        "请联系«d@example.com»谢谢",
        "Write to «mary.o'neil+shop@mail.example.co.uk».",
        "<«ops@corp.internal»>",
        "email='«ann@example.test»'",
        "«ｌｉ＠ｅｘａｍｐｌｅ．ｃｏｍ»",
        "GET /users?email=«ann%40example.com»&page=2",
        r"a fragment: Hi\n«ann\u0040example.com»\nBye",
        "«ann\u200b@example.com»",
        "«550e8400-e29b-41d4-a716-446655440000@example.com»",
        "我的邮箱是«张三@example.com»或«lisi@例子.中国»谢谢",
        "发给«王小明88@例子.com»，抄送«12345678@qq.com»",
        "«a@example.comb@example.org»",
        "http://example.com:8080?email=«ann@example.com» http://example.com:8080,«bo@example.com»",
        "https://example.com，邮箱:«ann@example.com»",
        "my ssh key is from ssh-keygen -C «ann@example.com»",
    ],
    "PHONE": [
        "我的手机是«13812345678»请回电",
        "«１３８１２３４５６７８»",
        "打«138 1234 5678»或«+86 139-1234-5678»",
        "加我vx«13812345678»",
        "user_«13812345678»",
        "7,«13812345678»,paid",
        "座机«010-62345678»，或«(0755) 8123 4567»",
        "电话是«62345678,4001234567»。",
        "«(415) 555-0132» or «415.555.0133» or «1-800-555-0199»",
        "«+44 20 7946 0958», «+1 (415) 555-0132 ext. 12», «+14155550132»",
        "«020 7946 0958» and «06 12 34 56 78»",
        "Call me at «4155550132».",
        "phone_number=«4155550132»",
        "Phone:\n«555 0132»",
        "«555 0132» (mobile)",
        "Smith«415-555-0132»thanks",
        "«415-555-0132»/«415-555-0133»",
        "me«+44 20 7946 0958»",
        "1.«13812345678» 2. «1381234567813912345678»",
        "zhang«13812345678»qq",
    ],
    "CARD": [
        "«4111111111111111»",
        "use«4111111111111111»exp12/27",
        "mastercard«5555 5555 5555 4444»cvv",
        "\x1b[1;32m«4111111111111111»\x1b[0m",
        "card «4111 1111 1111 1111» 12/27",
        "«5555-5555-5555-4444» 123",
        "Amex «3782 822463 10005»",
        "转到«6222021234567890128»里",
        "卡号«6217 0012 3456 7890 123»",
        "My card number is «1234 5678 9012 3456».",
    ],
    "IBAN": [
        "«DE89 3704 0044 0532 0130 00» please",
        "账户«GB82WEST12345698765432»。",
        "«gb82west12345698765432»",
        "«UA213223130000026007233566001» and «EG38 0019 0005 0000 0000 2631 8000 2»",
        "IBAN«DE89370400440532013000»thanks",
    ],
    "IP": ["来自«203.0.113.7»的请求", "«10.1.2.3»:8080.", "«2001:db8::8a2e:370:7334»", "[«fe80::1»]:80"],
    "SSN": [
        "«123-45-6789»",
        "社保号«536-90-4399»。",
        "SSN: «536904399»",
        "«536 90 4399»",
        "is«536-90-4399»and",
    ],
    "BIRTH_DATE": [
        "DOB: «03/14/1988», ordered on 03/14/2026",
        "i was born on the «3rd of march 1975» in Leeds",
        "my date of birth is «March 3, 1975».",
        "Date of birth (DD/MM/YYYY): «14.03.1988»",
        "出生日期：«1988年3月14日»，我是«1990年1月2日»出生的",
    ],
    "BANK_ACCOUNT": [
        "account number «12345678», sort code «20-00-00»",
        "routing «021000021» acct #«000123456789»",
        "收款账户是«1234 5678 90»",
    ],
    "ID_NUMBER": [
        "my driver's license is «D1234567» and my NHS number is «9434765919».",
        "national insurance number «QQ 12 34 56 C»",
        "CPF «123.456.789-09», aadhaar «2345 6789 0123»",
        "社保号是«A12345678»，QQ«88123456»",
        "微信号 «lxy_1988abc»",
        "加我微信 «wxid_8f3k2m9q»",
        "我的微信号是«zhangsan_88»",
        "微信：«lxy1988»，抖音号：«12345678»",
        "加我微信«zhangsan»吧",
        "退到支付宝账号«wangjg88»，淘宝账号：«tb_88231456»",
        "我的支付宝是 «wangjg88»",
        "from «wxid_8f3k2m9q»",
        "my wechat id is «lxy_abc», vx «lxy1988», telegram @«lxy_abc»",
    ],
    "SECRET": [
        "password: «p@ss&word#1»",
        "?password=«hunter22»&next=1",
        "my PIN is «4821»",
        "connect(password=«hunter22»)",
        "connect(password='«db_password»')",
        "DB_PASSWORD=«my_secret_password»",
        "Server=db;Password=«swordfish»;",
        "password = «swordfish»",
        "password: «correctHorseBattery»",
        "password: «$ecret99!»",
        "password: «Summer.2024»",
        "key «sk-proj-abcdEFGH1234ijklMNOP5678».",
        "«sk-0123456789abcdef0123456789abcdef»",
        "AWS_SECRET_ACCESS_KEY=«wJalrXUtnFEMI/K7MDENG/bPxRfiCYEXAMPLEKEY»",
        "«AKIAIOSFODNN7EXAMPLE»",
        "«ghp_" + "a1B2" * 9 + "»",
        "«eyJhbGciOiJIUzI1NiJ9." + "eyJzdWIi" * 400 + ".c2ln»",
        "Authorization: Bearer «abc123def456ghi789»",
        "x-api-key: «550e8400-e29b-41d4-a716-446655440000»",
        "my password is «hunter2».",
        "密码是«Abc12345»，别告诉别人",
        "{'password': '«correct horse»'}",
        "postgres://app:«s3cret»@db/orders",
        "postgres://app:«hunter2secret»@db.internal/x",
        "mysql://root:«S3cr3t!pw»@db.example.com:3306/x",
        "redis://:«p4ss#word»@cache.example.com",
        "amqp://app:«p@ss1»@mq.internal amqp://app:«p%40ss1»@mq.internal",
        "https://ci:«" + "a1B2" * 24 + "»@git.example.com/x.git",
        "«-----BEGIN RSA PRIVATE KEY-----\n" + "MIIEow+/\n" * 200 + "-----END RSA PRIVATE KEY-----» Thanks",
    ],
    "CN_ID": ["号码为«11010519491231002X»的人", "«110105 19491231 002x»", "身份证«110105194912310021»"],
    "PASSPORT": ["护照号«E12345678»已过期", "passport no. «533380006»", "«EA1234567»"],
    "PLATE": ["车牌«京A12345»违章", "«粤B·D12345»"],
    "ADDRESS": [
        "I live at «221B Baker Street, London NW1 6XE» and work nearby.",
        "«1600 Amphitheatre Parkway, Mountain View, CA 94043»",
        "ship it to «12 elm st apt 4» please",
        "«742 Evergreen Terrace».\nYes, that one.",
        "«P.O. Box 123»",
        "ship to «742 maplewood dr springfield il 62704»",
        "my address is «742 maplewood dr springfield il 62704»",
        "«742 maplewood way portland or 97201» is the new one",
        "ship to «742 maplewood springfield il 62704»",
        "i live at «12 oak ct, reno nv»",
        "deliver to «14 rose close, leeds ls1 4ab»",
        "it is at «742 maplewood dr», by the park",
        "She moved to «Hauptstraße 5» last year",
        "请寄到«上海市浦东新区世纪大道100号3号楼502室»，谢谢",
        "我在«朝阳区建国路88号»等你",
        "收货地址：«广东省 深圳市 南山区 科技园南区12栋» 明天送",
        "«南京市鼓楼区中山北路 200 号 3 栋 502»",
        "«阳光小区3栋2单元501»",
        "我在«幸福里小区5-2-301»",
        "放到«锦绣花园12-1502室»吧",
        "送«滨海大厦北塔32楼»",
        "寄到«紫金港校区蓝田学园3舍412»",
        "«浙江省杭州市余杭区五常街道»",
    ],
    "PERSON": [
        "收件信息：«王芳»",
        "我姓刘，叫«刘建国»",
        "My name is «Ana de Souza» and I want a refund",
        "my name is «john smith» and i need help",
        "Hi, I'm «Sarah» and this is «Tom» speaking",
        "Ask Dr. «O'Brien» first",
        "Name: «Li Na»\nCity: Leeds",
        "Kind regards,\n«Priya Patel»",
        "我叫«张三»想退货",
        "我叫«欧阳娜娜»，请帮忙",
        "收件人：«李小明»，请尽快",
        "我叫«王芳»。«王芳»的订单呢",
    ],
}
HARMLESS = [
    "Order 1234567890 was placed on 2026-03-14 12:20:39 for $1,299.00",
    "order number 4111111111111111, ORD-2026-000123, 112-1234567-1234567",
    "订单号：13812345678，金额12345678.90元，2026年3月14日",
    "订单202603141234567890已发货",
    "550e8400-e29b-41d4-a716-446655440000 and 13812345-6789-4111-8111-411111111111",
    "trace 4bf92f3577b34da6a3ce929d0e0e4736 at 1766690332123",
    "pi is 3.14159265358 and the answer is 12345678",
    "Call me on 2026-03-14 or 14.03.2026",
    "version 1.2.3.4 listens on 127.0.0.1:8080 since 12:30:45",
    "std::vector and logo@2x.png and react@18.2.0",
    "I forgot my password, and my card is not working",
    "I'm Canadian, with 2 Google Drive accounts; first_name = row.first_name",
    "my name is spelled wrong",
    "max_tokens: 4096, token = get_token()",
    "db.connect(password=db_password)",
    "login(user=name, password=value, retries=3)",
    "UPDATE users SET password = :new_password WHERE pwd = @oldPassword AND id = $1",
    "const password = req.body.password;",
    "class Login:\n    password: SecretStr\n    api_key: Optional[SecretStr] = None",
    "if password == confirm: password = await ask()",
    'password = input("Password: ").strip() or getpass("Password: ")',
    "Config{Password: cfg.DB.Password, Token: oauth2.StaticToken}",
    "api_key=settings_v2.openai_api_key, token = base64.b64encode(raw)",
    "this.password = newPassword;\nlet secret = process.env.JWT_SECRET",
    "postgres://app:${DB_PASSWORD}@db/orders",
    "git clone git@github.com:acme/shop.git && y = x@w.transpose()",
    "import (\n    name, phone, password,\n    host, port, user,\n)",
    "call(\n    password,\n    revision,\n)\n    12\tpassword\n    13\tretries",
    "name,price\nLamp,12",
    "ORD4111111111111111, deadbeef13812345678, order13812345678",
    "My savings account is 125000 dollars short, and the tax id is missing since 2026-03-14",
    "It is a 10 minute drive, 2 blocks down the road",
    "我叫了外卖，帮我叫车，坐地铁5号线",
    "酒店的地址是什么？IP地址是动态的",
    "ssh deploy@build-01.internal",
    "ssh -i ~/.ssh/id -p 22 deploy@build-01.internal && rsync -av . deploy@build.example.com:app",
    "root@web-01.internal:~$ git clone https://deploy@git.example.com/x.git",
    "postgres://user:password@db.example.com/x",
    "SKU 6901234567892, item number 4111111111111111, 条形码6901234567892, 6901234567892",
    "a 2 mile walk, 3 easy way to park, send it to 3 other people in 10001",
    "my wechat id is wrong and WeChat payment failed in wx.request(a)",
    "京东 JD0012345678 没到，淘宝订单DD20270101001，支付宝账号异常",
    "这个小区80-120平，公寓300-500元，花园2026-03-14开放",
    "微信支付失败，微信 iPhone15 打不开，微信openid",
    "4111111111111112 and 110105194912310021 fail their checksums",
]
CASES = [(kind, marked) for kind, cases in FOUND.items() for marked in cases]


def plain(marked):
    return re.sub("[«»]", "", marked)


def marked_up(text, detector=DEFAULT):
    for start, end, _ in reversed(spans_in(text, detector)):
        text = f"{text[:start]}«{text[start:end]}»{text[end:]}"
    return text


@pytest.mark.parametrize(("kind", "marked"), CASES, ids=[marked[:40] for _, marked in CASES])
def test_a_value_is_found_exactly(kind, marked):
    assert marked_up(plain(marked)) == marked
    assert {span.type for span in spans_in(plain(marked), DEFAULT)} == {kind}


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("Call +1 212 555 0188, 350 Fifth Avenue, New York, NY 10118", "Call [PHONE_1], [ADDRESS_1]"),
        ("card 4111 1111 1111 1111, 350 Fifth Avenue", "card [CARD_1], [ADDRESS_1]"),
        ("350 Fifth Avenue, New York 4111 1111 1111 1111", "[ADDRESS_1] [CARD_1]"),
        ("smtp://ann@example.com:hunter22@smtp.example.com", "smtp://[EMAIL_1]:[SECRET_1]@smtp.example.com"),
        (
            '{"wechat_id": "zhangsan", "wechat": "enabled"}',
            '{"wechat_id": "[ID_NUMBER_1]", "wechat": "enabled"}',
        ),
    ],
)
def test_neighbours_are_masked_each_as_what_it_is(text, masked):
    assert masked_file(text, DEFAULT) == masked


@pytest.mark.parametrize("settings", [{"allow": ("*@db.internal",)}, {"entities": ("SECRET",)}])
def test_a_password_in_a_url_does_not_depend_on_the_settings_for_email(settings):
    marked = "postgres://app:«hunter2secret»@db.internal/x"
    assert marked_up(plain(marked), Detector(PiiSettings(**settings))) == marked


@pytest.mark.parametrize("text", HARMLESS)
def test_harmless_text_stays_readable(text):
    assert marked_up(text) == text


def test_a_value_is_found_wherever_it_falls_in_a_long_text():
    rng = random.Random(4)
    cases = [marked for _, marked in CASES if "王芳" not in marked] * 3
    rng.shuffle(cases)
    marked = "".join(f"{case}\n!{rng.choice('~好') * rng.randrange(300)}!\n" for case in cases)
    text = plain(marked)
    view = View(text)
    found = [text[slice(*view.source_range(*span[:2]))] for span in merged(RULES_ALONE.find(view.text))]
    assert found == re.findall("«([^»]*)»", marked)


@pytest.mark.parametrize("separator", [" ", ",", "，", "\n"])
def test_no_value_is_lost_between_windows(separator):
    values = [f"138{number:08d}" if number % 3 else f"user{number}@example.com" for number in range(3000)]
    text = separator.join(values)
    assert [text[start:end] for start, end, _ in spans_in(text, DEFAULT)] == values


def test_the_prefilter_hides_nothing_that_a_recogniser_would_find():
    for _, marked in CASES:
        text = View(plain(marked)).text
        found = {at for span in DEFAULT.find(text) for at in range(span.start, span.end)}
        for rule in RULES:
            for result in recognizer(rule).analyze(text, [rule.type]):
                assert found >= set(range(result.start, result.end)), marked


@pytest.mark.parametrize("unit", ["1", "@", "a@", "1 ", "a.", "phone ", "北京市朝阳区", "sk-"])
def test_ten_megabytes_of_one_thing_finish_and_hide_nothing_after_them(unit):
    text = unit * (10_000_000 // len(unit.encode())) + "\n! ann@example.com"
    assert spans_in(text, DEFAULT)[-1] == (len(text) - 15, len(text), "EMAIL")


@pytest.mark.parametrize(
    "marked",
    [
        '{"phone": «4155550132», "total": 4155550133, "qty": 1.50}',
        '{"billingAddress": {"line1": "«The Old Mill»", "city": "Leeds"}, "first_name": "«ann»"}',
        '{"customer": {"name": "«Cher»"}, "product": {"name": "Desk Lamp"}, "name": "find_invoice"}',
        '[{"name": "«Alice»", "emails": ["«a@example.com»"]}]',
        '{"role": "assistant", "name": "Researcher", "token": "the"}',
        '{"收件人": "«阿明»", "access_token": "«abc»", "password": null, "order_id": 13812345678}',
        r'{"«ann@example.com»": "\ud83d\ude00 \u6211«x\u0040example.com»"}',
        r'{"arguments": "{\"mobile\": «13812345678», \"note\": \"a\\n«b@example.com»\"}"}',
    ],
)
def test_json_is_read_by_its_keys_and_stays_valid(marked):
    assert marked_up(plain(marked)) == marked
    masked = masked_file(plain(marked), DEFAULT)
    assert not any(value in masked for value in re.findall("«([^»]*)»", marked))
    inner = json.loads(masked)
    if "arguments" in inner:
        assert json.loads(inner["arguments"]) == {"mobile": "[PHONE_1]", "note": "a\n[EMAIL_1]"}


@pytest.mark.parametrize(
    "marked",
    [
        "id,first_name,Phone Number,password\r\n1,«ann»,«4155550132»,«swordfish»\r\n"
        "2,,n/a,«a b»\r\n \r\n3,«bo»,,\r\n\r\nyes, so, well, fine",
        "surname,qty\r«okafor»,2\r«ng»,1",
        'Rows:\n"note";"last_name";"dob"\n"a;\n""b""";"«de la Cruz»";«1988-03-14»\nDone',
        "姓名\t电话\t金额\n«阿明»\t«62345678»\t62345679",
        "| Name | Mobile | Total |\n|---|---|--:|\n| «Cher» | «5550132» | 5550133 |",
        "| name | phone |\n|---|---|\n| **«张三»** | «5550132» |\n| <b>«Cher»</b> | «5550133» |",
        ",surname,qty\n0,«okafor»,2\n1,«ng»",
        r'{"result": "sku,password\nA1,«swordfish»", "next": "a,b"}',
    ],
)
def test_a_table_is_read_by_its_headers(marked):
    assert marked_up(plain(marked)) == marked


@pytest.mark.parametrize(
    "marked",
    [
        "id,surname,note\n1,«okafor»,a\0b\n\x002,«ng»,c",
        "id,sur\0name,note\n1,«okafor»,c",
        r"a fragment:\nid,surname,note\n1,«okafor»,a\u0000b\n2,«ng»,c",
        "t\0o\0 \0«" + "\0".join("ann@example.com") + "»\0 \0o\0k\0",
        "password:\0 «hunt\0er2xyz»",
        "«4111 1111\0 1111 1111»",
        "7\0«4111111111111111»\0«4111111111111111»",
        r'{"dob\u0000": "«1990-01-02»"}',
    ],
)
def test_a_texts_own_nul_hides_nothing(marked):
    assert marked_up(plain(marked)) == marked


def test_a_tenant_chooses_entities_patterns_and_allowed_values():
    settings = PiiSettings(
        entities=("EMAIL",),
        patterns=(
            OwnPattern(name="STAFF", regex=r"EMP-\d{4}"),
            OwnPattern(name="MEMBER", regex=r"会员号(?P<value>\d+)"),
        ),
        allow=("*@acme.example", "emp-0000"),
    )
    marked = "«a@example.com» Help@Acme.example 13812345678 «EMP-1234» EMP-0000 会员号«88»"
    assert marked_up(plain(marked), Detector(settings)) == marked


def test_a_pattern_that_would_backtrack_for_ever_is_linear():
    detector = Detector(PiiSettings(patterns=(OwnPattern(name="SLOW", regex="(x+)+y"),)))
    assert spans_in("x" * 1_000_000, detector) == []


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: PiiSettings(entities=("emial",)), "Did you mean EMAIL"),
        (lambda: PiiSettings(allow=(" ",)), "empty value"),
        (lambda: OwnPattern(name="staff id", regex="x"), "such as EMPLOYEE_ID"),
        (lambda: OwnPattern(name="STAFF", regex="(?<=x)y"), "no lookaround"),
        (lambda: OwnPattern(name="STAFF", regex="x*"), "matches empty text"),
    ],
)
def test_a_mistake_in_the_settings_is_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_the_unlabelled_shipping_form_loses_its_name_and_a_day_is_no_name():
    shipping = "张伟 13912345678 广东省深圳市南山区科技园路1号"
    assert {span.type for span in RULES_ALONE.find(shipping)} == {"PERSON", "PHONE", "ADDRESS"}
    assert DEFAULT.find("Call me Monday or call me ASAP about firmware 1.0.0.12, IMEI 490154203237518") == []
