"""The `eval` commands. `group` lists them."""
