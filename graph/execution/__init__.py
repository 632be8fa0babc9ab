"""One pass over a run. Each part runs in a `frame`, and reaches outside through `durable` and `calling`."""
