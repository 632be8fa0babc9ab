"""The A2A routes."""

from litestar.handlers import ASGIRouteHandler

ROUTES: list[ASGIRouteHandler] = []
