import csv
import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sluiceway.evals.labels.files import LabelRow, conversations, read_labels
from sluiceway.store.errors import SluicewayError

LABELS = [
    ("Where is it, please?", ("shipping",)),
    ('他说"退款"; ok\nsecond\u2028line', ("billing", "refunds")),
    ("rain|snow\ttoday", ("weather/find",)),
]


def sheet(separator=",", header=("input", "expected"), between=" > ", above=(), labels=LABELS, **dialect):
    out = io.StringIO()
    rows = [*above, header, *([text, between.join(route)] for text, route in labels)]
    csv.writer(out, delimiter=separator, **dialect).writerows(rows)
    return out.getvalue()


def lines(input="input", expected="expected", end="\n"):
    return "".join(json.dumps({input: t, expected: r}, ensure_ascii=False) + end for t, r in LABELS)


@pytest.fixture
def read(tmp_path):
    def read(content, name="labels.csv", **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_labels(tmp_path / name, **options)

    return read


SAME_LABELS = {
    "commas": sheet(),
    "semicolons": sheet(";"),
    "tabs": sheet("\t"),
    "bars": sheet("|"),
    "byte-order mark": "\ufeff" + sheet(),
    "header case": sheet(header=("Input", " EXPECTED ")),
    "all quoted": sheet(";", quoting=csv.QUOTE_ALL),
    "blank rows": "\n,\n" + sheet() + ",\n\n , \n",
    "title rows": sheet(";", above=[["Routing labels, March", ""], ["Exported", "2026-03-01"], []]),
    "title that names a column": sheet(above=[["Input"]]),
    "separator hint": "sep=;\n" + sheet(";"),
    "old Mac line ends": sheet(lineterminator="\n").replace("\n", "\r"),
    "joined exports": sheet(labels=LABELS[:1]) + sheet(labels=LABELS[1:]),
    **{f"steps by {mark!r}": sheet(between=mark) for mark in (">", ", ", ";", "|", " -> ", "→", "，", "\n")},
    "JSON Lines": lines(),
    "JSON Lines from Windows": "\ufeff" + lines("Input", "Expected", end="\r\n\r\n"),
}


@pytest.mark.parametrize("form", SAME_LABELS)
def test_a_file_reads_the_same_however_it_was_saved(read, form):
    assert [(row.input, row.expected) for row in read(SAME_LABELS[form])] == LABELS


def test_rows_know_their_first_line_run_and_tenant(read):
    assert read('Title\nRun ID,note,Tenant,expected\n007,"two\nlines",acme,a\n\n r2 ,,,[]\n') == [
        LabelRow(line=3, run="007", tenant="acme", expected=("a",)),
        LabelRow(line=6, run="r2", expected=()),
    ]


@pytest.mark.parametrize("cell", ['["a", "b"]', "['a', 'b']", "['a' 'b']", "[a, b]"])
def test_a_cell_may_hold_a_list(read, cell):
    assert read(sheet(labels=[("hi", [cell])]))[0].expected == ("a", "b")


def test_expected_is_optional_when_only_inputs_are_wanted(read):
    assert read("Input\nhello\n", need_expected=False) == [LabelRow(line=2, input="hello", expected=())]
    assert read('{"input": ""}', need_expected=False) == [LabelRow(line=1, input="", expected=())]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("text,label\nhi,a\n", ":1: no header row names .* starts with 'text,label'"),
        ("input,expected\nhi,a\nyes, please,b\n", ":3: this row has 3 cells and the header has 2"),
        ("input,expected,\nyes, please,b\n", ":2: this row has 3 cells"),
        ('input,expected\n"hi,a\nbye,b\n', ":2: a quote in this row is not closed"),
        ('input,expected\n"hi,a\n"bye",b\n', ":2: a quote in this row is not closed"),
        ("thread,input,expected\n2.02701E+17,hi,a\n", ":2: the thread .* a spreadsheet has rounded"),
        ("input,expected\nhi,\n", ":2: this row has no `expected`"),
        ("input,expected\n,a\n", ":2: this row has neither"),
        ("input,expected\nhi,a > > b\n", ":2: `expected` must be"),
        ("input,expected,Expected\nhi,a,b\n", ":1: `expected` is given twice"),
        ("input,expected,expected 2\nhi,a,b\n", ":1: 'expected 2': put the whole route"),
        ("my bill,billing\ninput,expected\nhi,shipping\n", ":1: .* stands above the header"),
        ("input,expected\n你好,a\n".encode("gbk"), ':2: this is not UTF-8.*"CSV UTF-8"'),
        ('{"input": "a", "expected": ["a"]}\n{"input": "b"', ":2: each line must be one whole JSON object"),
        ('[{"input": "a", "expected": ["a"]}]', ":1: each line must be one JSON object"),
        ('{"input": 5, "expected": ["a"]}', ":1: `input` must be text"),
        ('{"run": true, "expected": ["a"]}', ":1: `run` must be text"),
        ('{"input": "a", "expected": [["a"]]}', ":1: `expected` must be"),
        ('{"input": "a", "expected": null}', ":1: this row has no `expected`"),
    ],
)
def test_a_mistake_is_named_with_its_line(read, content, message):
    with pytest.raises(SluicewayError, match=f"labels.csv{message}"):
        read(content)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    st.lists(st.text(' ,;|\t"\n\u2028\x0c\x85a{>你', min_size=1).filter(str.strip)), st.sampled_from(",;\t|")
)
def test_any_input_survives_a_spreadsheet(tmp_path_factory, texts, separator):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    path.write_bytes(sheet(separator, labels=[(text, ["a"]) for text in texts]).encode())
    assert [row.input for row in read_labels(path)] == texts


def test_rows_that_share_a_thread_are_one_conversation(read):
    rows = read(
        "Thread,input,reply,expected\n1,查订单,已签收。,a\n2,hi,,b\n,alone,,b\n1,那退了吧,,c\n,alone,,b\n"
    )

    assert [[(row.input, row.reply) for row in each] for each in conversations(rows)] == [
        [("查订单", "已签收。"), ("那退了吧", None)],
        [("hi", None)],
        [("alone", None)],
        [("alone", None)],
    ]


def test_a_thread_is_the_same_however_its_number_is_written(read):
    rows = read(
        "".join(f'{{"thread": {name}, "input": "x", "expected": []}}\n' for name in ("12", '"１２"', '" 12"'))
    )

    assert len(conversations(rows)) == 1


def test_a_sheet_may_be_kept_in_chinese(read):
    assert read("会话ID,input,expected,客服回复\n7,在吗,【】,在的\n") == [
        LabelRow(line=2, thread="7", input="在吗", expected=(), reply="在的")
    ]


def test_a_workbook_is_told_how_to_be_saved(read):
    with pytest.raises(SluicewayError, match="CSV UTF-8"):
        read(b"PK\x03\x04\xff", "labels.xlsx")


def test_a_reply_may_be_data(read):
    assert read('{"input": "x", "expected": [], "reply": {"paid": true}}')[0].reply == '{"paid":true}'


def test_threads_in_merged_cells_are_refused(read):
    with pytest.raises(SluicewayError, match=":3: `thread` is empty here"):
        read("thread,input,expected\nc1,order?,a\n,yes,a\nc2,refund?,b\n,yes,b\n")


@pytest.mark.parametrize("between", [">", "＞", " －＞ ", "=>", "→", "》", "｜", "；", "、"])
def test_steps_are_separated_in_either_width(read, between):
    assert read(f"input,expected\nhi,a{between}b\n")[0].expected == ("a", "b")


@pytest.mark.parametrize("header", ["会话,输入,期望", "会话,问题,预期路由", "会话ID,用户消息,期望结果"])
def test_every_header_may_be_chinese(read, header):
    assert read(f"{header}\n7,在吗,客服\n") == [
        LabelRow(line=2, thread="7", input="在吗", expected=("客服",))
    ]


def test_chinese_columns_beside_the_english_ones_are_notes(read):
    assert read("input,问题,输入,expected,期望\nhi,a,b,c,d\n") == [
        LabelRow(line=2, input="hi", expected=("c",))
    ]


@pytest.mark.parametrize(
    "content", ["input,expected,会话\na,b,售后\nc,d,售后\n", '{"input": "a", "expected": [], "会话": "售后"}']
)
def test_a_column_that_may_be_notes_or_threads_is_refused(read, content):
    with pytest.raises(SluicewayError, match=r":1: `会话` may hold notes.*`thread`"):
        read(content)
