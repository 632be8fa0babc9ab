"""`python -m grafana` writes the dashboards' JSON."""

from pathlib import Path

from grafana_foundation_sdk.cog.encoder import JSONEncoder

from grafana import cost, health, runs

FOLDER = Path(__file__).parent / "dashboards"


def generate() -> dict[str, str]:
    """Each file's name and text."""
    boards = {"cost": cost.dashboard(), "runs": runs.dashboard(), "health": health.dashboard()}
    encoder = JSONEncoder(sort_keys=True, indent=2)
    return {f"{name}.json": encoder.encode(board) + "\n" for name, board in boards.items()}


if __name__ == "__main__":
    for name, text in generate().items():
        (FOLDER / name).write_text(text, encoding="utf-8")
