"""Where other people's clients are installed, and what keeps them from calling out."""

import os
from pathlib import Path

import pytest

_FOLDER = os.environ.get("GPUPOOL_TEST_CLIENTS", "")
ENVIRONMENTS = Path(_FOLDER).absolute()
opt_in = pytest.mark.skipif(not _FOLDER, reason="opt-in: set GPUPOOL_TEST_CLIENTS, as in docs/clients.md")

NO_CALLING_OUT = {
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
}
