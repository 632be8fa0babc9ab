"""The Prometheus route."""

from litestar.handlers import ASGIRouteHandler

ROUTES: list[ASGIRouteHandler] = []
