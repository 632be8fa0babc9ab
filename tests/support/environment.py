"""What tests need from the machine. Without it they skip with a reason, except in CI, where they fail."""

import os
import shutil
import socket
from pathlib import Path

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


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def files_holding(folder, text):
    """Every file under `folder` whose raw bytes contain `text`."""
    return [path for path in Path(folder).rglob("*") if path.is_file() and text.encode() in path.read_bytes()]
