"""The Prometheus route."""

from litestar.handlers import BaseRouteHandler

ROUTES: list[BaseRouteHandler] = []
