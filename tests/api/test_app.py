"""Credentials, CORS, the model list, error shapes and the OpenAPI document."""

import re

import openai
import pytest
from fastapi import WebSocket
from openai.types import Model
from websockets.asyncio.client import connect

from gpupool.api.auth import AdminCaller, CurrentCaller
from tests.api.scripted import KEY, MODEL
from tests.api.wire import error_of, raw_post

ORIGIN = {"Origin": "http://page.test"}


@pytest.fixture
def app(app):
    @app.get("/api/v1/whoami")
    async def whoami(caller: CurrentCaller, times: int = 1):
        return caller.key_id * times

    @app.get("/api/v1/secrets")
    async def secrets(_: AdminCaller, times: int):
        return "for the admin"

    @app.get("/v1/broken")
    async def broken():
        raise RuntimeError("secret")

    @app.websocket("/link")
    async def link(socket: WebSocket):
        await socket.accept()
        await socket.send_text("its own guard")
        await socket.close()

    return app


async def test_every_route_but_the_public_ones_needs_a_key(app, stranger):
    routes = [(method, path) for path, methods in app.openapi()["paths"].items() for method in methods]
    assert ("get", "/api/v1/whoami") in routes
    routes.remove(("get", "/health"))
    wrong = ["Bearer sk-wrong", "Bearer", f"Basic {KEY}", KEY, "Bearer clé".encode()]
    for method, path in [*routes, ("post", "/health"), ("options", "/v1/models"), ("get", "/nowhere")]:
        for headers in [{}, {"Cookie": f"key={KEY}"}, *({"Authorization": value} for value in wrong)]:
            response = await stranger.request(method, path, headers=headers)
            assert response.status_code == 401
            if not path.startswith("/v1/messages"):  # whose errors have Anthropic's shape
                assert error_of(response, 401)["code"] == "invalid_api_key"
            assert response.headers["www-authenticate"] == "Bearer"


async def test_public_routes_need_none(stranger):
    for path in ("/health", "/openapi.json", "/docs"):
        assert (await stranger.get(path)).status_code == 200
    assert (await stranger.head("/health")).status_code == 200


async def test_either_header_gives_an_added_route_its_caller(stranger):
    for headers in (
        {"Authorization": f"bearer  {KEY}"},
        {"X-API-Key": KEY},
        {"Authorization": "Bearer unused", "X-API-Key": KEY},
    ):
        assert (await stranger.get("/api/v1/whoami", headers=headers)).json() == "key-1"


async def test_an_admins_route_refuses_another_key_before_it_reads_the_request(http):
    assert error_of(await http.get("/api/v1/secrets"), 403)["code"] == "forbidden"


async def test_the_key_is_checked_before_the_body_arrives(url):
    async with raw_post(url, "/v1/completions", length=1000, key="sk-wrong") as reader:
        assert b" 401 " in await reader.readline()


async def test_websockets_are_left_to_guard_themselves(url):
    async with connect(url.replace("http", "ws") + "/link", proxy=None) as socket:
        assert await socket.recv() == "its own guard"


async def test_only_v1_answers_a_preflight(stranger):
    asked = ORIGIN | {
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization",
    }
    response = await stranger.options("/v1/chat/completions", headers=asked)
    assert response.status_code == 200
    assert response.headers["access-control-allow-headers"] == "authorization"
    assert "access-control-allow-credentials" not in response.headers
    response = await stranger.options("/api/v1/whoami", headers=asked)
    assert "access-control-allow-origin" not in response.headers


async def test_a_page_can_read_replies_and_errors(stranger):
    for path, key, status in (("models", KEY, 200), ("models", "sk-wrong", 401), ("broken", KEY, 500)):
        response = await stranger.get(f"/v1/{path}", headers=ORIGIN | {"X-API-Key": key})
        assert (response.status_code, response.headers["access-control-allow-origin"]) == (status, "*")
        assert "X-Gpupool-Route" in response.headers["access-control-expose-headers"]


async def test_the_frameworks_errors_have_openais_shape(http):
    assert "POST /v1/nowhere" in error_of(await http.post("/v1/nowhere"), 404)["message"]
    response = await http.get("/v1/completions")
    assert (error_of(response, 405)["code"], response.headers["allow"]) == ("method_not_allowed", "POST")
    assert error_of(await http.get("/api/v1/whoami?times=x"), 400)["param"] == "times"
    assert "secret" not in error_of(await http.get("/v1/broken"), 500)["message"]


@pytest.mark.parametrize("path", ["/v1/models", "/v1/models/"])
async def test_models_are_listed_with_their_window(http, path):
    (entry,) = (await http.get(path)).json()["data"]
    model = Model.model_validate(entry, strict=True)
    assert (model.id, model.max_model_len) == (MODEL, 8192)


async def test_a_model_is_found_with_its_slash_in_any_case(http, sdk):
    assert (await sdk.models.retrieve(MODEL.upper())).id == MODEL
    assert (await http.get(f"/v1/models/{MODEL.lower()}")).json()["id"] == MODEL
    with pytest.raises(openai.NotFoundError, match="Acme/Other") as raised:
        await sdk.models.retrieve("Acme/Other")
    assert raised.value.code == "model_not_found"


async def test_the_openapi_document_describes_the_bodies(stranger):
    await stranger.get("/openapi.json")  # the second reply is built from a cached document
    response = await stranger.get("/openapi.json")
    paths, schemas = response.json()["paths"], response.json()["components"]["schemas"]
    assert set(re.findall(r"#/components/schemas/(\w+)", response.text)) <= set(schemas)
    for path, field in (("/v1/chat/completions", "messages"), ("/v1/completions", "prompt")):
        operation = paths[path]["post"]
        schema = schemas[
            operation["requestBody"]["content"]["application/json"]["schema"]["$ref"].split("/")[-1]
        ]
        assert set(schema["required"]) == {"model", field}
        assert "min_p" in schema["properties"]
        assert "guided_json" not in schema["properties"]
        assert operation["security"]
    assert "security" not in paths["/health"]["get"]
