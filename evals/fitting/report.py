"""What a fit tells its user."""

import msgspec


class Validation(msgspec.Struct, frozen=True, kw_only=True):
    """Measured on examples that were held out. The threshold was chosen on the same ones."""

    examples: int
    """Held-out examples in scope, on which all but the last figure are measured."""
    accuracy: float
    accuracy_by_level: list[float]
    """The share whose first step is right, whose first two are, and so on."""
    sure: float
    accuracy_when_sure: float | None
    out_of_scope_unsure: float | None


class FitReport(msgspec.Struct, frozen=True, kw_only=True):
    rows: int
    examples: int
    """The rows that are left once repeated inputs are merged."""
    out_of_scope_examples: int
    routes: int
    features: list[str]
    threshold: float
    validation: Validation | None
    """None where no route has two examples."""
    notes: list[str]
    seconds: float
