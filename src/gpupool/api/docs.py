"""`/docs`: Swagger UI from a CDN, pinned by checksum, since it shares the console's origin."""

from fastapi import APIRouter
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import HTMLResponse

_RELEASE = "https://cdn.jsdelivr.net/npm/swagger-ui-dist@5.36.0"
_SCRIPT, _STYLE = f"{_RELEASE}/swagger-ui-bundle.js", f"{_RELEASE}/swagger-ui.css"
_SHA384 = {
    _SCRIPT: "fUpRgC19yPykTqzdrUbdAg8NTiu16NEKf9U12J+IJWCg8/1mEI8f2+PEIz60Wyd+",
    _STYLE: "z/AtSaOHGn5MJ5auAHXUypohywlIWLBZo1jeGmhdpVIbCnFhxAH92cwdV41oyINc",
}


def docs_routes() -> APIRouter:
    router = APIRouter(include_in_schema=False)
    plain = get_swagger_ui_html(
        openapi_url="openapi.json", title="gpupool", swagger_js_url=_SCRIPT, swagger_css_url=_STYLE
    )
    page = bytes(plain.body).decode()
    for url, digest in _SHA384.items():
        page = page.replace(f'"{url}"', f'"{url}" integrity="sha384-{digest}" crossorigin="anonymous"')

    @router.api_route("/docs", methods=["GET", "HEAD"])
    async def get_docs() -> HTMLResponse:
        return HTMLResponse(page)

    return router
