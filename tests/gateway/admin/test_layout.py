from datetime import datetime, timedelta
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sluiceway.evals.trajectory import Hop
from sluiceway.gateway.admin.console import charts, formats
from sluiceway.gateway.admin.console.periods import PRESETS, period_of
from sluiceway.gateway.admin.console.waterfall import waterfall

NOW = datetime.fromisoformat("2027-01-01T09:30")


def hop(kind, start_ms, duration_ms, *children, cost=None, **details):
    return Hop(
        id="",
        kind=kind,
        name=kind,
        status="done",
        started_at=NOW + timedelta(milliseconds=start_ms),
        duration_ms=duration_ms,
        cost_usd=cost and Decimal(cost),
        details=details | {"cost_usd": cost and Decimal(cost)},
        children=list(children),
    )


@pytest.mark.parametrize(
    ("preset", "since", "before"),
    [
        ("24h", "2026-12-31T10:00", "2027-01-01T10:00"),
        ("7d", "2026-12-26", "2027-01-02"),
        ("month", "2027-01-01", "2027-01-02"),
        ("last-month", "2026-12-01", "2027-01-01"),
    ],
)
def test_periods_across_a_new_year(preset, since, before):
    assert period_of(preset, None, None, NOW)[:2] == tuple(map(datetime.fromisoformat, (since, before)))


@settings(derandomize=True, deadline=None)
@given(st.sampled_from(list(PRESETS)), st.floats(0, 0.999999), st.floats(0, 1), st.integers(0, 7))
def test_an_axis_holds_everything_in_a_readable_number_of_columns(preset, start, share, shrink):
    period = period_of(preset, None, None, NOW)
    first = period.since + (period.before - period.since) * start
    last = first + (period.before - first - timedelta(microseconds=1)) * share / 10**shrink
    axis = charts.axis_for(period, first, last)
    assert period.since <= axis.start <= first <= last < axis.start + axis.columns * axis.step
    assert 7 <= axis.columns <= charts.MOST_COLUMNS + 1


def test_columns_stack_to_scale_and_the_smallest_names_share_a_colour():
    names = list("abcdefgh")
    cells = [(0, name, Decimal(10)) for name in names] + [(2, "b", Decimal(20))]
    chart = charts.stacked(charts.Axis(NOW, timedelta(days=1), 3, False), names, cells, formats.money)
    assert chart.names == [*"abcdef", charts.OTHERS]
    assert [text for _, text in chart.levels] == ["0", "20", "40", "60", "80"]
    assert [column.total for column in chart.columns] == ["$80.00", "$0.00", "$20.00"]
    assert chart.columns[0].pieces[-1] == (6, charts.OTHERS, "$20.00", 0, 25)
    assert chart.columns[2].pieces == [(1, "b", "$20.00", 75, 25)]


def test_a_days_wait_for_approval_does_not_hide_the_work():
    day = 86_400_000
    fall = waterfall([hop("llm", 0, 500), hop("approval", 500, day), hop("llm", 500 + day, 500)])
    assert [(round(row.x), round(row.width)) for row in fall.rows] == [(0, 45), (45, 11), (55, 45)]
    assert [pause.length_ms for pause in fall.pauses] == [day]


def test_steps_and_stages_add_up_what_ran_inside_them():
    inner = hop("node", 0, 90, hop("llm", 0, 40, cost="0.25"), hop("llm", 40, 40, cost="0.5"), stage="plan")
    fall = waterfall(
        [
            hop("node", 0, 100, inner, stage="plan"),
            hop("node", 10, 60, stage="plan"),
            hop("node", 100, 100, hop("node", 100, 50, hop("llm", 100, 50), stage="build")),
        ]
    )
    assert [(row.depth, row.amount) for row in fall.rows[:4]] == [(0, 0.75), (1, 0.75), (2, 0.25), (2, 0.5)]
    assert fall.stages == [("plan", 100, 0.75), ("build", 50, 0)]


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        ({"role": "user", "content": [{"type": "text", "text": "你好"}]}, "你好"),
        ({"role": "ROLE_AGENT", "messageId": "1", "parts": [{"text": "a"}, {"text": "b"}]}, "a\nb"),
        (
            {"content": None, "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": "{}"}}]},
            "f({})",
        ),
        ({"type": "tool_use", "name": "f", "input": {"a": 0}}, {"name": "f", "input": {"a": 0}}),
        ({"role": "tool", "tool_call_id": "1", "content": r'{"\u72b6\u6001": 1}'}, '{"状态":1}'),
        ({"role": "user", "content": r"C:\users"}, r"C:\users"),
        ({"role": "user", "content": {"name": "f", "arguments": {"a": None}}}, 'f({"a":null})'),
        (
            {
                "name": "billing",
                "tool_calls": [{"index": 1, "function": {"name": "f", "arguments": r'["\u72b6"]'}}],
            },
            'billing: f(["状"])',
        ),
    ],
)
def test_a_message_reads_as_what_it_says(message, shown):
    assert formats.gist(message) == shown
