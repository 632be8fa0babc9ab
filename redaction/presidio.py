"""The parts of Presidio that the rules use, loaded without the rest.

Importing its package imports spaCy and every recogniser, which takes 60 MB and over a second. So the few
modules are run on their own, outside `sys.modules`, and a program that imports Presidio gets all of it.
"""

import builtins
import functools
import importlib
import importlib.util
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

PACKAGE = "presidio_analyzer"
_PREDEFINED = "predefined_recognizers"
_MODULES = {
    "AnalysisExplanation": "analysis_explanation",
    "RecognizerResult": "recognizer_result",
    "EntityRecognizer": "entity_recognizer",
    "LocalRecognizer": "local_recognizer",
    "Pattern": "pattern",
    "PatternRecognizer": "pattern_recognizer",
    "CreditCardRecognizer": f"{_PREDEFINED}.generic.credit_card_recognizer",
    "IbanRecognizer": f"{_PREDEFINED}.generic.iban_recognizer",
    "IpRecognizer": f"{_PREDEFINED}.generic.ip_recognizer",
    "UsSsnRecognizer": f"{_PREDEFINED}.country_specific.us.us_ssn_recognizer",
}


def _class(name: str) -> Any:
    return getattr(_module(_MODULES[name]), name)


@functools.cache
def _module(name: str) -> Any:
    package: Any = importlib.util.find_spec(PACKAGE)
    path = Path(package.origin).parent / f"{name.replace('.', '/')}.py"
    spec: Any = importlib.util.spec_from_file_location(f"{PACKAGE}.{name}", path)
    module = importlib.util.module_from_spec(spec)
    vars(module)["__builtins__"] = vars(builtins) | {"__import__": _import}
    spec.loader.exec_module(module)
    return module


def _import(name: str, scope: Any = None, local: Any = None, fromlist: Any = (), level: int = 0) -> Any:
    package, _, inner = name.partition(".")
    if package != PACKAGE:
        return builtins.__import__(name, scope, local, fromlist, level)
    if inner == "nlp_engine":  # named only in annotations
        return SimpleNamespace(NlpArtifacts=Any)
    return _module(inner) if inner else SimpleNamespace(**{each: _class(each) for each in fromlist})


if TYPE_CHECKING:
    import presidio_analyzer as analyzer
    from presidio_analyzer import predefined_recognizers as predefined
else:
    try:
        analyzer = predefined = SimpleNamespace(**{name: _class(name) for name in _MODULES})
    except (ImportError, OSError, LookupError, AttributeError):  # a later release may move its modules
        analyzer = importlib.import_module(PACKAGE)
        predefined = importlib.import_module(f"{PACKAGE}.{_PREDEFINED}")

__all__ = ["analyzer", "predefined"]
