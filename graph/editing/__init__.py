"""Changing a supervisor without touching the file.

A `draft` is what an admin has typed. `versions` saves it, and shares traffic out, as the `changes` that every
process reads. `text` has a version's differences from another, and its YAML.
"""
