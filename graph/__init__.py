"""Durable graphs, supervisors and routers. Each of these imports only those after it.

- `temporal/` shares runs among replicas.
- `runtime` is what the gateway calls.
- `editing/` keeps the versions that admins make in the console.
- `lifecycle/` takes a run from its admission to its end, through pauses and changes of process.
- `definition/` is what users build graphs from.
- `execution/` is what those parts run on, in one pass over a run.
- `state/` holds a graph's typed fields, and `storage/` the tables.

The other modules are shared with the gateway: the config's `spec`, the `views` and `errors` that callers get,
the `calls` and `scheduling` that the gateway provides, and the `codec`. `user_types/` reads
users' own types, and `learned/` is the learned router.
"""
