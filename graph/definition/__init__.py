"""What users build graphs from. Start at `parts`, which has the two kinds: workers and nodes.

Workers are in `agents`, `supervisor` and `graphs`. Nodes are in `nodes`, and are joined by `patterns`,
`flows`, `branches` and `routing`. `loading` builds workers from the config, and `chart` draws them.
"""
