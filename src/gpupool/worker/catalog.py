"""Which chat model suits a machine whose owner named none."""

from typing import NamedTuple

from gpupool.config import DEFAULT_ENGINE_CONFIGS
from gpupool.worker.survey import Machine

READABLE_SPEED = 10  # tokens a second
_BANDWIDTH_USED = 0.7  # the share of the measured bandwidth that decoding is expected to reach
_MEMORY_FACTOR = 1.25  # the weights, and room for a KV cache and activations


class Candidate(NamedTuple):
    model_id: str
    parameters: float  # each of two bytes

    def fits(self, machine: Machine) -> bool:
        return 2 * self.parameters * _MEMORY_FACTOR <= machine.memory_bytes

    def suits(self, machine: Machine) -> bool:
        weights = 2 * self.parameters
        speed = _BANDWIDTH_USED * machine.bandwidth / weights  # a token reads every weight once
        return self.fits(machine) and speed >= READABLE_SPEED


# Best first. All are ungated, Apache-licensed and Llama-shaped, and answer without thinking aloud first.
RANKED = (
    Candidate("Qwen/Qwen2.5-32B-Instruct", 32.8e9),
    Candidate("Qwen/Qwen2.5-14B-Instruct", 14.8e9),
    Candidate("Qwen/Qwen3-4B-Instruct-2507", 4.02e9),
    Candidate("Qwen/Qwen2.5-1.5B-Instruct", 1.54e9),
    Candidate("Qwen/Qwen2.5-0.5B-Instruct", 0.494e9),
    Candidate("HuggingFaceTB/SmolLM2-360M-Instruct", 0.362e9),
    Candidate("HuggingFaceTB/SmolLM2-135M-Instruct", 0.135e9),
)
DEFAULT = Candidate(DEFAULT_ENGINE_CONFIGS["llm"]["model_id"], 7.62e9)


def shortlist(machine: Machine, from_default: bool = False) -> list[str]:
    """The models to try, in order: those that fit and are quick enough to read, and the smallest anyway.

    With `from_default`, the type's default leads wherever it fits, and only smaller ones follow.
    """
    suited = [each for each in RANKED if each.suits(machine) or each is RANKED[-1]]
    if from_default and DEFAULT.fits(machine):
        suited = [DEFAULT, *(each for each in suited if each.parameters < DEFAULT.parameters)]
    return [each.model_id for each in suited]
