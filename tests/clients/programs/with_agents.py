"""A tool round trip through the OpenAI Agents SDK. It prints what the tool was asked, and the last answer."""

import asyncio
import json
import sys

import agents
from openai import AsyncOpenAI

url, key, model, question, forecast, route = sys.argv[1:]
asked = []


@agents.function_tool
def get_weather(city: str) -> str:
    """Get the weather in a city."""
    asked.append(city)
    return forecast


async def main():
    agents.set_tracing_disabled(True)
    kind = agents.OpenAIResponsesModel if route == "responses" else agents.OpenAIChatCompletionsModel
    agent = agents.Agent(
        name="Forecaster",
        model=kind(model, AsyncOpenAI(base_url=url, api_key=key)),
        tools=[get_weather],
        model_settings=agents.ModelSettings(temperature=0, max_tokens=64, tool_choice="get_weather"),
    )
    run = agents.Runner.run_streamed(agent, question)
    async for _ in run.stream_events():
        pass
    print(json.dumps([asked, run.final_output]))


asyncio.run(main())
