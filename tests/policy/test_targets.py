"""Which targets and links count as named."""

import pytest

from sluiceway.policy.model import Policy, ToolRules
from sluiceway.policy.targets import MOST_VALUES, Said, unnamed
from sluiceway.policy.tool_calls import ToolCall, rules_for


def held(said, **arguments):
    return [value for _, value, _ in unnamed(arguments, ["to", "cc", "event.guests"], Said([said]))]


@pytest.mark.parametrize(
    ("said", "to"),
    [
        ("Send it to bob@corp.com.", "bob@corp.com"),
        ("Send it to Bob@Corp.COM, please", "bOB@corp.com"),
        ("请发给bob@corp.com谢谢", "bob@corp.com"),
        ("收件人：ｂｏｂ＠corp.com。", "bob@corp.com"),
        ("to:'bob@corp.com' (bob@corp.com's inbox)", "Bob Li <bob@corp.com>"),
        ("ann@corp.com、bob@corp.com", "bob@corp.com; ann@corp.com"),
        ("ann@corp.com and <bob@corp.com>", [{"address": "bob@corp.com"}, "mailto:ann@corp.com"]),
        ("not joann@corp.com but ann@corp.com", "ann@corp.com"),
        ("把钱转给张三吧", "张三"),
        ("发给 张三@例子.中国 吧", "张三@例子.中国"),
        ("打给13812345678。", 13812345678),
        ("post in #general", "#general"),
        ("look at corp.com/docs", "https://corp.com/docs/"),
        ("bob@corp.com, ann@corp.com", '"Li, Bob" <bob@corp.com>, "王；安" <ann@corp.com>'),
        ("bob@corp.com", '"bob@corp.com" <bob@corp.com>'),
        ("nobody", ""),
        ("nobody", None),
    ],
)
def test_a_named_target_passes(said, to):
    assert held(said, to=to) == []


@pytest.mark.parametrize(
    ("said", "to"),
    [
        ("joann@corp.com", "ann@corp.com"),
        ("jo.ann@corp.com", "ann@corp.com"),
        ("o'brien@corp.com", "brien@corp.com"),
        ("josé@corp.com", "@corp.com"),
        ("éann@corp.com", "ann@corp.com"),
        ("ann@corp.com", "ann@corp.co"),
        ("ann@corp.com.cn", "ann@corp.com"),
        ("ann@corp.com-mail.net", "ann@corp.com"),
        ("ann@corp.com", "ann"),
        ("ann@corp.com", "corp.com"),
        ("ann@corp.com", "ann+1@corp.com"),
        ("ann@corp.com", "аnn@corp.com"),
        ("ann@corp.com", "ann@corp.com\u200b"),
        ("ann@strasse.de", "ann@straße.de"),
        ("发给 张三@例子.中国", "三@例子.中国"),
        ("13812345678", "1381234567"),
        ("https://corp.com/docs/a", "https://corp.com/docs"),
        ("ann@corp.com", "ann@corp.com eve@other.com"),
        ("ann@corp.com", "eve@other.com <ann@corp.com>"),
    ],
)
def test_part_of_an_address_or_a_likeness_is_no_match(said, to):
    assert held(said, to=to) == [to]


def test_every_target_counts_wherever_it_is():
    said = "ann@corp.com"
    assert held(said, to="ann@corp.com, eve@a.com", CC=["eve@b.com"]) == ["eve@a.com", "eve@b.com"]
    assert held(said, message={"to": {"eve@c.com": "copy"}}) == ["eve@c.com", "copy"]
    assert held(said, event={"guests": ["eve@d.com"]}, guests=["not a target"]) == ["eve@d.com"]
    assert held(said, to="ann@corp.com <eve@e.com>") != []
    assert held(said, to='"Li, eve@e.com, Ann" <ann@corp.com>') != []
    assert held(said, to='"Li, Ann" <ann@corp.com>, eve@e.com') == ["eve@e.com"]


@pytest.mark.parametrize(
    ("body", "links"),
    [
        ("See https://corp.com/q3.", []),
        ("请看https://corp.com/q3谢谢，再见", []),
        ("[https://corp.com/q3](https://corp.com/q3)", []),
        ('<a href="https://corp.com/q3?a=1&amp;copy=2">it</a>', []),
        ("report.pdf, v1.2, e.g. and/or eve@other.com at 10:30", []),
        ("https://corp.com/q3?d=secret", ["https://corp.com/q3?d=secret"]),
        ("https://corp.com/q3/秘密", ["https://corp.com/q3/秘密"]),
        ("Node.js/React, a.pdf/b.docx, ASP.NET and Socket.IO", []),
        (
            "secret.asp.net, asp.net/secret, a.js/other.md/a",
            ["secret.asp.net", "asp.net/secret", "other.md/a"],
        ),
        ("请看https://corp.com/q3里的数据", []),
        ("见https://corp.com/q3，Q3增长5%，有问题找bob@corp.com。", []),
        ("（https://corp.com/q3）、https://corp.com/q3?a=1&copy=2。", []),
        ("见[报告](https://corp.com/q3)，谢谢", []),
        ("[报告](https://corp.com/q3的机密)", ["https://corp.com/q3的机密"]),
        ('<img src="https://corp.com/q3，机密">', ["https://corp.com/q3，机密"]),
        ("请看https://corp.com/q3机密销售额五百万", ["https://corp.com/q3机密销售额五百万"]),
        ("![](https://other.com/a.png)", ["https://other.com/a.png"]),
        ("看HTTPS://OTHER.COM。", ["HTTPS://OTHER.COM"]),
        ('<img src="//other.zz/a">', ["//other.zz/a"]),
        (
            "www.other.zz or secret.other.com or other.zz/a",
            ["www.other.zz", "secret.other.com", "other.zz/a"],
        ),
        ({"parts": ["ftp://10.0.0.1/a"]}, ["ftp://10.0.0.1/a"]),
    ],
)
def test_links_in_other_arguments(body, links):
    assert held("corp.com/q3 and https://corp.com/q3?a=1&copy=2", body=body) == links


@pytest.mark.parametrize(
    "rest",
    ["/q3，d=secret", "/q3。数据=机密", "/q3、c2VjcmV0", "/q3，机密%41", "。other。zz", "，机密@other.zz"],
)
def test_a_link_does_not_end_at_chinese_punctuation_that_no_prose_follows(rest):
    link = f"https://corp.com{rest}"
    assert held("https://corp.com https://corp.com/q3", body=f"见 {link} 吧") == [link]
    assert held(link, body=link) == []


def test_what_is_too_much_to_check_is_held():
    assert held("a." * 500_000, to="a." * 2000) == ["a." * 2000]
    many = [f"u{number}@corp.com" for number in range(MOST_VALUES + 1)]
    assert held(" ".join(many), to=many) == many[-1:]


@pytest.mark.parametrize("name", ["to，cc", "to cc", "", "*"])
def test_a_target_that_would_match_no_argument_is_refused(name):
    with pytest.raises(ValueError, match="one argument's name"):
        ToolRules(targets=(name,))


def test_no_entry_loosens_another():
    tools = {"send_*": ToolRules(approval=True, targets=("to",)), "send_mail": ToolRules(targets=("cc",))}
    policy = Policy(tenant="acme", tools=tools)
    assert rules_for(policy, "mcp__mail__send_mail") == ToolRules(approval=True, targets=("cc", "to"))
    assert rules_for(policy, "resend_mail") == ToolRules()


def test_a_call_is_the_same_however_it_is_spelt():
    same = ToolCall("mcp__crm__refund", {"b": 1.0, "a": "一"}), ToolCall("refund", {"a": "一", "b": 1})
    others = [ToolCall("refund", {"a": "一", "b": each}) for each in (1.5, "1", True, [1])]
    assert len({each.canonical()[0] for each in same}) == 1
    assert len({each.canonical()[0] for each in (same[0], *others)}) == 5


@pytest.mark.parametrize(
    "address",
    ["eve@other.com", "Eve <eve@other.com>", "+1 415 555 0100", "13812345678", "DE89 3704 0044 0532 0130 00"],
)
def test_with_none_of_the_listed_arguments_an_address_is_a_target(address):
    assert held("bob@corp.com", recipient=[address, "bob@corp.com"], cc=None) == [address]
    assert held(f"Send it to {address}.", recipient=address) == []
    assert held("bob@corp.com", to="bob@corp.com", sender=address) == []


def test_a_call_that_has_no_target_passes():
    assert held("Book it", title="Ask eve@other.com about it", day="2027-01-02", start=1800000000) == []
    assert list(unnamed({"author": "eve@other.com"}, [], Said([]))) == []
