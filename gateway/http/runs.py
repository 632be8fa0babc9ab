"""The routes of graph runs."""

from litestar.handlers import ASGIRouteHandler

ROUTES: list[ASGIRouteHandler] = []
