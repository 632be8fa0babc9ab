"""A governance and observability gateway for multi-agent systems.

The public names are listed in `_public`, which is imported at first use so that commands start quickly.
"""

import importlib as _importlib
import typing as _typing

if _typing.TYPE_CHECKING:
    from sluiceway._public import *  # noqa: F403
else:

    def __getattr__(name):
        if name == "__all__" or not name.startswith("_"):
            public = _importlib.import_module("sluiceway._public")
            if name in (*public.__all__, "__all__"):
                return getattr(public, name)
        raise AttributeError(f"module 'sluiceway' has no attribute {name!r}")

    def __dir__():
        return __getattr__("__all__")
