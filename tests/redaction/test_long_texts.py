from sluiceway.redaction.known import AT_ONCE, Known
from sluiceway.redaction.spans import DECLARED, Span


def test_a_known_value_is_found_once_wherever_a_long_text_is_cut():
    (known := Known()).learn("Zq-4471", DECLARED)
    for start in range(AT_ONCE - 9, AT_ONCE + 2):
        assert known.find(" " * start + "ZQ-4471 and so on") == [Span(start, start + 7, DECLARED)]
        assert known.find("x" * start + "ZQ-4471 and so on") == []
