"""Names in free text, found by spaCy models."""


class NameFinder:
    pass
