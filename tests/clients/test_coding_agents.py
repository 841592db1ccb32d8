"""Real coding agents on our routes, set up as docs/clients.md says. No model here is able enough for them,
so a script plays the model: it calls one of the agent's tools, and then answers."""

import asyncio
import json
import os

from gpupool.api import create_app
from gpupool.engines.text.chat import ChatTemplate
from gpupool.protocol.events import CallDelta, Delta
from tests.api.answers import saying
from tests.api.scripted import KEY, MODEL, ScriptedService, output, serve
from tests.clients.setting import ENVIRONMENTS, NO_CALLING_OUT, opt_in
from tests.engines.text.replies import FAMILIES
from tests.engines.tiny import sentencepiece

pytestmark = opt_in

NOTE = "The harbour opens at nine."
ANSWER = "It opens at nine."
CODEX = """
model = "{model}"
model_provider = "gpupool"
web_search = "disabled"
check_for_update_on_startup = false
analytics.enabled = false
features.plugins = false

[model_providers.gpupool]
name = "gpupool"
base_url = "{url}/v1"
env_key = "GPUPOOL_API_KEY"
wire_api = "responses"
"""


class Player(ScriptedService):
    def __init__(self, tool, arguments):
        self._call = CallDelta(0, "call_1", tool, json.dumps(arguments))
        super().__init__()

    def run(self, task, caller):
        offered = [tool.name for tool in task.tools.offered] if task.tools else []
        calls = self._call.name in offered and not results(task)
        calling = Delta(0, (1,), reasoning="I will look.", calls=(self._call,), finish="tool_calls")
        self.script = (output(calling, last=True),) if calls else saying(ANSWER)
        return super().run(task, caller)


def results(task):
    return [message.content for message in task.prompts[0].messages if message.role == "tool"]


async def ask(agent, folder, *words, **variables):
    program = ENVIRONMENTS / agent / "node_modules" / ".bin" / agent
    env = NO_CALLING_OUT | {"HOME": str(folder), "PATH": os.environ["PATH"]} | variables
    pipes = {"stdin": asyncio.subprocess.DEVNULL, "stdout": asyncio.subprocess.PIPE}
    process = await asyncio.create_subprocess_exec(program, *words, "When?", cwd=folder, env=env, **pipes)
    try:
        printed, _ = await asyncio.wait_for(process.communicate(), 200)
    finally:
        if process.returncode is None:
            process.terminate()
    assert ANSWER in printed.decode()


def check_round_trip(player, result):
    """The second prompt also starts with the first, so that it would be found cached."""
    first, second = [task for task in player.tasks if task.tools]
    assert result in results(second)[0]
    template = ChatTemplate(sentencepiece(FAMILIES["hermes"]))
    before, after = (
        template.render(task.prompts[0].messages, task.tools.offered) for task in (first, second)
    )
    assert after.startswith(before.removesuffix("[reply]"))


async def test_claude_code_reads_a_file(tmp_path):
    (note := tmp_path / "note.txt").write_text(NOTE)
    player = Player("Read", {"file_path": str(note)})
    async with serve(create_app(player)) as url:
        variables = {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_AUTH_TOKEN": KEY, "ANTHROPIC_MODEL": MODEL}
        variables |= {"ANTHROPIC_DEFAULT_HAIKU_MODEL": MODEL, "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1"}
        await ask("claude", tmp_path, "--print", **variables)
    check_round_trip(player, NOTE)


async def test_codex_reads_a_file(tmp_path):
    (tmp_path / "note.txt").write_text(NOTE)
    (tmp_path / ".codex").mkdir()
    player = Player("exec_command", {"cmd": "cat note.txt"})
    async with serve(create_app(player)) as url:
        (tmp_path / ".codex" / "config.toml").write_text(CODEX.format(model=MODEL, url=url))
        await ask("codex", tmp_path, "exec", "--skip-git-repo-check", GPUPOOL_API_KEY=KEY)
    check_round_trip(player, NOTE)
