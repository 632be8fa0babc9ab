"""The Litestar app and its routes."""
