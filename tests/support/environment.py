"""What tests need from the machine. Without it they skip with a reason, except in CI, where they fail."""

import os
import shutil
import subprocess
from pathlib import Path

import apsw
import pytest


def missing(reason):
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


def shared_path(*parts):
    """A path in the folder of public data sets and tokenizer files, which is not part of the project."""
    folder = os.environ.get("SLUICEWAY_SHARED")
    if not folder:
        pytest.skip("SLUICEWAY_SHARED does not name the folder of public data sets")
    return Path(folder, *parts)


def program(name):
    return shutil.which(name) or missing(f"{name} is not installed")


def connect_sqlite(path):
    """Never with `sqlite3`, whose own copy of SQLite would not see the locks of a gateway in this process."""
    connection = apsw.Connection(str(path))
    connection.set_busy_timeout(5000)
    return connection


def files_holding(folder, text):
    """Every file under `folder` whose raw bytes contain `text`."""
    # In another process, because closing a database's file in this one would drop SQLite's locks on it.
    command = [
        "grep",
        "--recursive",
        "--files-with-matches",
        "--fixed-strings",
        "--no-messages",
        "--",
        text,
        folder,
    ]
    found = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"LC_ALL": "C"})
    assert Path(folder).exists()
    return [Path(line) for line in found.stdout.splitlines()]
