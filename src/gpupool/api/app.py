"""Assembles the application: routes, the credential check, CORS and error replies."""

from collections.abc import Callable
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Response
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from gpupool.api.anthropic.routes import anthropic_routes
from gpupool.api.auth import RequireCredential
from gpupool.api.docs import docs_routes
from gpupool.api.errors import HANDLERS, json_response
from gpupool.api.openai.routes import openai_routes
from gpupool.api.openapi import complete_spec
from gpupool.api.service import TaskService
from gpupool.api.traffic import ID_HEADER, Traffic
from gpupool.protocol.limits import Limits


def create_app(
    service: TaskService,
    limits: Limits | None = None,
    health: Callable[[], object] | None = None,
    traffic: Traffic | None = None,
) -> FastAPI:
    """HTTP routes that are added later need a credential too. `limits` defaults to the environment's."""
    app = _App(
        title="gpupool",
        version=version("gpupool"),
        docs_url=None,
        redoc_url=None,
        exception_handlers=HANDLERS,
    )
    app.traffic = traffic or Traffic()
    app.add_middleware(RequireCredential, service=service)
    app.include_router(docs_routes())
    app.include_router(openai_routes(service, limits or Limits()))
    app.include_router(anthropic_routes(service, limits or Limits()))

    @app.api_route("/health", methods=["HEAD"], include_in_schema=False)
    @app.get("/health")
    async def get_health() -> Response:
        return json_response(health() if health else {"status": "healthy"})

    return app


class _App(FastAPI):
    traffic: Traffic

    def build_middleware_stack(self) -> ASGIApp:
        """CORS goes around everything, so that a page can read a 401 or a 500 too."""
        plain = super().build_middleware_stack()
        shared = CORSMiddleware(
            plain,
            allow_origins=["*"],  # safe because no cookie is a credential
            allow_methods=["*"],
            allow_headers=["*"],
            allow_private_network=True,
            expose_headers=["X-Gpupool-Route", "Retry-After", "X-Should-Retry", ID_HEADER],
        )

        async def stack(scope: Scope, receive: Receive, send: Send) -> None:
            app = shared if scope.get("path", "").startswith("/v1/") else plain
            await self.traffic.handle(app, scope, receive, send)

        return stack

    def openapi(self) -> dict[str, Any]:
        return complete_spec(super().openapi())
