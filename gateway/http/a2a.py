"""The A2A routes."""

from litestar.handlers import BaseRouteHandler

ROUTES: list[BaseRouteHandler] = []
