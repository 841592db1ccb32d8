"""Generate text with a model's layers in the pool, and only its embedding and output layer here.

    gpupool up --model HuggingFaceTB/SmolLM2-135M-Instruct
    python examples/hidden_states.py HuggingFaceTB/SmolLM2-135M-Instruct "The capital of France is"

It suits the families whose embeddings go into the first layer as they are, such as Llama, Qwen and Mistral.
"""

import asyncio
import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from gpupool import AsyncClient
from gpupool.distributed import DistributedInferenceSession, SessionConfig


async def main(name: str, prompt: str) -> None:
    tokenizer = AutoTokenizer.from_pretrained(name)
    ends = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).requires_grad_(False)
    del ends.model.layers

    async with AsyncClient() as client:
        route = await client.route(name)
    for worker in route:
        print(f"Layers {worker.blocks.start}:{worker.blocks.end} run on {worker.name}")

    ids, answer = tokenizer(prompt)["input_ids"], []
    async with DistributedInferenceSession(SessionConfig(name, max_length=len(ids) + 12), route) as session:
        for _ in range(12):
            states = await session.step(ends.model.embed_tokens(torch.tensor(ids)))
            ids = [int(ends.lm_head(ends.model.norm(states[-1])).argmax())]
            answer += ids
        print(f"{session.get_stats()['avg_latency_ms']:.0f} ms a step")
    print(tokenizer.decode(answer))


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    asyncio.run(main(*sys.argv[1:]))
