"""The routes of graph runs."""

from litestar.handlers import BaseRouteHandler

ROUTES: list[BaseRouteHandler] = []
