"""A graph's state: the `schema` that a user declares, and the `values` that one run holds."""
