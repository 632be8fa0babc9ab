"""The `sluiceway` command."""
