"""A tool round trip through LiteLLM. It prints what the tool was asked, and the last answer."""

import json
import sys

import litellm

url, key, model, question, forecast = sys.argv[1:]
parameters = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
function = {"name": "get_weather", "description": "Get the weather in a city.", "parameters": parameters}
messages = [{"role": "user", "content": question}]


def ask(tool_choice):
    reply = litellm.completion(
        model=f"openai/{model}",
        api_base=url,
        api_key=key,
        messages=messages,
        tools=[{"type": "function", "function": function}],
        tool_choice=tool_choice,
        temperature=0,
        max_tokens=64,
    )
    return reply.choices[0].message


litellm.telemetry = False
messages.append(ask({"type": "function", "function": {"name": "get_weather"}}))
calls = messages[-1].tool_calls
messages += [{"role": "tool", "tool_call_id": call.id, "content": forecast} for call in calls]
print(json.dumps([[json.loads(call.function.arguments)["city"] for call in calls], ask("auto").content]))
