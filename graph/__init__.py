"""Graphs, supervisors, routers, checkpoints and approvals."""
