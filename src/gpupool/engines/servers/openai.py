"""Any OpenAI-compatible server, such as Ollama."""

from gpupool.engines.generation import LLMBackend
from gpupool.engines.servers.backend import Backend
from gpupool.engines.servers.engine import ServerEngine


class OpenAIEngine(ServerEngine):
    backend = Backend
    backend_type = LLMBackend.OPENAI
