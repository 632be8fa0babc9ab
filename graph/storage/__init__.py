"""The tables of `runs`, their `journal` and their `approvals`, all sealed as `stored` says."""
