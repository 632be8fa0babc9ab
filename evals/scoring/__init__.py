"""Scoring recorded routes against labels. It starts at `routes.score_routes`."""
