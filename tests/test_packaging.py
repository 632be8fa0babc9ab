import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_build_lists_everything_in_the_package():
    """An editable install finds a new module that the wheel would lack."""
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["hatch"]["build"]["only-include"]
    present = (each for each in (ROOT / "src" / "sluiceway").iterdir() if each.name != "__pycache__")

    assert {each.resolve() for each in present} == {(ROOT / each).resolve() for each in listed}
