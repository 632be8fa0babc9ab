"""The console's navigation, in the order shown."""

from typing import NamedTuple


class Section(NamedTuple):
    group: str
    path: str
    key: str
    """Opens the section when typed after `g`."""
    icon: str
    """An SVG path, stroked in a square of 20 by 20."""


SECTIONS = {
    "Costs": Section("Spend", "", "c", "M3 17h14M5.5 14v-4M10 14V4M14.5 14V7.5"),
    "Waste": Section(
        "Spend",
        "/waste",
        "w",
        "M10 2.8c3 3.6 5 6.3 5 9.2a5 5 0 0 1-10 0c0-2.9 2-5.6 5-9.2zM7.8 12.3a2.3 2.3 0 0 0 2 2",
    ),
    "Runs": Section("Traffic", "/runs", "r", "M3 5h7M6 10h8M10 15h7"),
    "End users": Section(
        "Traffic", "/users", "u", "M13 6.5a3 3 0 1 1-6 0 3 3 0 0 1 6 0M4 17c0-3 2.5-4.8 6-4.8s6 1.8 6 4.8"
    ),
    "Graphs": Section(
        "Traffic", "/graphs", "h", "M2.5 8h4v4h-4zM13.5 3h4v4h-4zM13.5 13h4v4h-4zM6.5 10H10M13.5 5H10v10h3.5"
    ),
    "Scores": Section(
        "Quality", "/scores", "s", "M10 2.8l2.2 4.6 5 .7-3.6 3.5.9 5L10 14.2l-4.5 2.4.9-5L2.8 8.1l5-.7z"
    ),
    "Routing": Section(
        "Quality", "/routing", "m", "M2.5 10H7c3 0 3-5 6-5h4M7 10c3 0 3 5 6 5h4M15 3l2 2-2 2M15 13l2 2-2 2"
    ),
    "Approvals": Section(
        "Control", "/approvals", "a", "M17 10a7 7 0 1 1-14 0 7 7 0 0 1 14 0M7 10.2l2.2 2.2L13.2 8"
    ),
    "Denials": Section(
        "Control", "/denials", "d", "M10 2.5l6 2.3v4.7c0 3.8-2.4 6.5-6 8-3.6-1.5-6-4.2-6-8V4.8zM7.5 9.8h5"
    ),
}
