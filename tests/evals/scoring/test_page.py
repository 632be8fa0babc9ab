import re

from sluiceway.evals.scoring.page import most_confused_part, report_page
from sluiceway.evals.scoring.report import Confusion
from sluiceway.evals.scoring.routes import score_routes
from tests.evals.recording import labels, record_run


async def test_the_page_is_self_contained_and_keeps_users_text_as_text(store):
    markup = '"><img src=x>'
    await record_run(store, "right", ["a"], cost=None)
    await record_run(store, markup, [markup], markup, version=markup, at=86_400)
    report = await score_routes(
        store, labels(("a", {"run": "right"}), ("a", {"run": markup})), by=["version"]
    )

    page = report_page(report, min_accuracy=0.9)

    assert not re.search(r"<(img|script|link)|https?:|url\(|@import", page)
    for shown in "&lt;img src=x&gt;", "50.0%", "Gate failed", "Accuracy by day", "no known price":
        assert shown in page


async def test_with_no_labels_the_page_shows_the_signs_that_need_none(store):
    assert "Nothing was scored" in report_page(await score_routes(store))
    await record_run(store, "r1", ["a", "a"])

    assert "Signs that need no labels" in report_page(await score_routes(store))


def test_a_large_matrix_keeps_its_mistakes_and_its_total():
    counts = [[int(row == column) for column in range(40)] for row in range(40)]
    counts[39][38] = 5

    part = most_confused_part(Confusion(1, [f"m{n}" for n in range(40)], counts))

    assert (part.names[-3:], part.counts[-2][-3], sum(map(sum, part.counts))) == (
        ["m38", "m39", "(17 others)"],
        5,
        45,
    )
