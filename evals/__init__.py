"""Labels, scores, comparisons, reports and router fitting."""
