"""The routes behind the LangGraph checkpointer and store."""

from litestar.handlers import ASGIRouteHandler

ROUTES: list[ASGIRouteHandler] = []
