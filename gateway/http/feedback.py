"""The route by which callers label runs."""

from litestar.handlers import ASGIRouteHandler

ROUTES: list[ASGIRouteHandler] = []
