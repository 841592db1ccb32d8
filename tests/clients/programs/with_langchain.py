"""A tool round trip through LangChain. It prints what the tool was asked, and the last answer."""

import json
import sys

from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI

url, key, model, question, forecast = sys.argv[1:]
asked = []


@tool
def get_weather(city: str) -> str:
    """Get the weather in a city."""
    asked.append(city)
    return forecast


chat = ChatOpenAI(base_url=url, api_key=key, model=model, temperature=0, max_tokens=64, streaming=True)
messages = [HumanMessage(question)]
messages.append(chat.bind_tools([get_weather], tool_choice="get_weather").invoke(messages))
messages += [get_weather.invoke(call) for call in messages[-1].tool_calls]
print(json.dumps([asked, chat.bind_tools([get_weather]).invoke(messages).content]))
