"""The call pipeline, protocol adapters, upstream clients and the HTTP app."""
