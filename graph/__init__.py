"""Durable graphs, supervisors and routers. The modules fall into three groups.

What users build: `state`, `nodes`, `flows`, `branches`, `patterns`, `routing`, `agents`, `tools`,
`supervisor` and `graphs`, all made of `parts`. `spec` and `loading` build the same from the config.

One pass over a run: `passes` gives the graph a `frame`, and whatever reaches outside goes through `durable`
and `calling`, which take from the `journal` what an earlier pass finished.

The life of a run: `runtime` is the door, `admission` lets a request in, `driver` advances it, `desk` takes
people's decisions, and `takeover` finds runs that lost their process. `runs` and `approvals` are the tables.
"""
