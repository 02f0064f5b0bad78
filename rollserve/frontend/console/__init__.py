"""The console: static files, which hold no data and so need no API key."""

from aiohttp import web


def add_routes(router: web.UrlDispatcher) -> None:
    """Everything at and under /console."""
