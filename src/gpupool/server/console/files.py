"""Serves the console's page and its static files, under a strict content security policy."""

from pathlib import Path

from fastapi import APIRouter, Request, Response
from starlette.staticfiles import StaticFiles

FOLDER = Path(__file__).with_name("static")

_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "connect-src 'self'",
    "img-src 'self' data:",  # the pictures that models draw and are shown
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",  # with no policy allowed, the browser turns no string into markup
    "trusted-types 'none'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",  # else an upgrade could mix two releases' modules
}
# Not left to `mimetypes`: Windows' registry often calls scripts plain text, and browsers then refuse them.
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}


def file_routes() -> APIRouter:
    router, files = APIRouter(include_in_schema=False), StaticFiles(directory=FOLDER)

    @router.api_route("/static/{path:path}", methods=["GET", "HEAD"])
    async def get_static_file(path: str, request: Request) -> Response:
        response = await files.get_response(path, request.scope)
        response.headers.update(_HEADERS)
        response.headers["Content-Type"] = f"{_TYPES.get(Path(path).suffix, 'text/plain')}; charset=utf-8"
        return response

    @router.api_route("/", methods=["GET", "HEAD"])
    async def get_console(request: Request) -> Response:
        return await get_static_file("index.html", request)

    return router
