"""Batch files for a scripted engine."""

import json

from tests.end_to_end.pool import MODEL

STALL = json.dumps({"fault": "stall", "at": 1})  # a prompt whose answer never ends


def batch_file(path, *prompts, completions=False):
    with path.open("w", encoding="utf-8") as file:
        for number, prompt in enumerate(prompts, 1):
            url = "/v1/completions" if completions else "/v1/chat/completions"
            asked = {"prompt": prompt} if completions else {"messages": [{"role": "user", "content": prompt}]}
            body = {"model": MODEL, "max_tokens": 2, **asked}
            print(
                json.dumps({"custom_id": f"line-{number}", "method": "POST", "url": url, "body": body}),
                file=file,
            )
    return path
