import json

from hypothesis import given, settings
from hypothesis import strategies as st

from sluiceway.evals.labels.columns import columns_of, read_columns
from sluiceway.evals.labels.files import read_labels
from sluiceway.store.errors import SluicewayError

names = st.sampled_from(["a", "退款", "a > b", "b", "c", " a", ""])
routes = st.lists(names, max_size=2)
plain = st.fixed_dictionaries(
    {"input": st.text(max_size=3), "expected": routes}, optional={"run": names, "tenant": names}
)
odd = st.dictionaries(
    st.sampled_from(["input", "run", "Run", "expected", "x"]), names | routes | st.none() | st.just(7)
)


def outcome(read):
    try:
        found = read()
    except SluicewayError as error:
        return str(error)
    return list(found.lines), found.tenants, found.runs, found.inputs, found.expected


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.lists(plain | odd, max_size=3), st.sampled_from(["\n", "\r\n", "\r", "\n\n"]))
def test_the_quick_reader_gives_what_the_thorough_one_does(tmp_path_factory, rows, ending):
    path = tmp_path_factory.getbasetemp() / "labels.jsonl"
    path.write_bytes("".join(json.dumps(row) + ending for row in rows).encode())

    assert outcome(lambda: read_columns(path)) == outcome(lambda: columns_of(read_labels(path)))
