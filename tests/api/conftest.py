"""A fresh server over a scripted service for each test, and clients that hold its key."""

import httpx2
import openai
import pytest

from gpupool.api import create_app
from tests.api.scripted import KEY, ScriptedService, serve


@pytest.fixture
def service():
    return ScriptedService()


@pytest.fixture
def app(service):
    return create_app(service)


@pytest.fixture
async def url(app):
    async with serve(app) as url:
        yield url


@pytest.fixture
async def stranger(url):
    async with httpx2.AsyncClient(base_url=url, trust_env=False, timeout=60) as client:
        yield client


@pytest.fixture
async def http(url):
    headers = {"Authorization": f"Bearer {KEY}"}
    async with httpx2.AsyncClient(base_url=url, headers=headers, trust_env=False, timeout=60) as client:
        yield client


@pytest.fixture
async def sdk(url, stranger):
    return openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=KEY, http_client=stranger, max_retries=0)
