"""A router learned from labelled inputs: its saved form, its features and its decisions."""
