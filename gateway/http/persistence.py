"""The routes behind the LangGraph checkpointer and store."""

from litestar.handlers import BaseRouteHandler

ROUTES: list[BaseRouteHandler] = []
