"""The console's pages."""

from litestar.types import ControllerRouterHandler

ROUTES: list[ControllerRouterHandler] = []
