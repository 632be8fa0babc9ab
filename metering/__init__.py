"""Usage, prices, budgets, limits, metrics and traces."""
