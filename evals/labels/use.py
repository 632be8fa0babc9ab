"""The account of a set of labels, so that none is dropped silently."""

import msgspec

LINES_SHOWN = 10


class LabelUse(msgspec.Struct, kw_only=True):
    """What became of each label. The lists give the first few lines of the file."""

    source: str
    """`file`, `people` or `model`."""
    total: int = 0
    unmatched: int = 0
    unmatched_lines: list[int] = []
    unmatched_turns: int = 0
    """Those of the unmatched rows that were looked for by their `thread`'s earlier inputs too."""
    absent_tenants: dict[str, str | None] = {}
    """Tenants in the file that have no selected run, each with the one that differs only in letter case."""
    repeated: int = 0
    """Rows that a later row replaces, because it names the same run or input."""
    conflicting: int = 0
    """Those of the repeated rows that expect another route than the later row."""
    conflicting_lines: list[int] = []
    ambiguous: int = 0
    """Rows left unscored because they name no tenant, and several tenants use their run id."""
    ambiguous_lines: list[int] = []
    never_chosen: list[str] = []
    """Expected names that no selected run went to, which may be misspelt."""
