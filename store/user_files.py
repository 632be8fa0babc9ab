"""Reading the text files that users write."""

import sys
from pathlib import Path

from sluiceway.store.errors import SluicewayError


def read_text(path: Path) -> str:
    """The file's text, or standard input's for `-`."""
    try:
        return (sys.stdin.buffer.read() if str(path) == "-" else path.read_bytes()).decode("utf-8-sig")
    except OSError as error:
        raise SluicewayError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        is_sheet = path.suffix.lower() in (".csv", ".tsv", ".txt", ".xlsx", ".xls")
        how = ' In Excel, choose the type "CSV UTF-8".' * is_sheet
        raise SluicewayError(
            f"{path}:{line}: this is not UTF-8 text. Save the file as UTF-8.{how}"
        ) from error
