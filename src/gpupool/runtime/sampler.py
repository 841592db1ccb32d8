"""Turns logits into tokens. Only `sample` and `score` read a result, so nothing else waits for the device."""

import math

import numpy as np
import torch

from gpupool.runtime.device import upload
from gpupool.runtime.noise import draw_key, gumbel_noise
from gpupool.runtime.request import Progress, SamplingParams, TokenScore
from gpupool.runtime.sequence import Sequence

SAMPLER_VERSION = 1  # part of a model's fingerprint: raise it with any change that moves a seeded answer
MIN_TEMPERATURE = 1e-5  # anything colder is greedy


def sample(logits: torch.Tensor, sequences: list[Sequence]) -> list[Progress]:
    """Add a token to each sequence. `logits` is float32 [sequences, vocabulary], and is overwritten."""
    scored = [row for row, sequence in enumerate(sequences) if sequence.request.logprobs is not None]
    raw = take_rows(logits, scored).clone() if scored else None
    tokens: list[int] = choose(logits, sequences).tolist()
    scores: dict[int, TokenScore] = {}
    if raw is not None:
        counts = [sequences[row].request.logprobs or 0 for row in scored]
        scores = dict(zip(scored, score(raw, [max(tokens[row], 0) for row in scored], counts), strict=True))
    return [
        sequence.accept(tokens[row] if tokens[row] >= 0 else None, scores.get(row))
        for row, sequence in enumerate(sequences)
    ]


def score(logits: torch.Tensor, tokens: list[int], counts: list[int]) -> list[TokenScore]:
    """For each row, the log probability of its token and of its `count` likeliest ones."""
    logprobs = logits.log_softmax(dim=-1)
    chosen = logprobs.gather(1, upload(tokens, torch.int64, logits.device)[:, None])[:, 0]
    top = logprobs.topk(min(max(counts), logits.shape[1]))
    rows = zip(chosen.tolist(), top.indices.tolist(), top.values.tolist(), counts, strict=True)
    return [TokenScore(own, tuple(zip(ids, values, strict=True))[:count]) for own, ids, values, count in rows]


def choose(logits: torch.Tensor, sequences: list[Sequence]) -> torch.Tensor:
    """Each row's token, or -1 where its best score is not finite."""
    drawn = []
    for row, sequence in enumerate(sequences):
        _adjust(logits, row, sequence)
        if sequence.request.sampling.temperature >= MIN_TEMPERATURE:
            drawn.append(row)
    if len(drawn) == len(sequences):
        logits = _perturb(logits, sequences)
    elif drawn:
        rows = upload(drawn, torch.int64, logits.device)
        logits[rows] = _perturb(logits[rows], [sequences[row] for row in drawn])
    if logits.is_cpu:  # numpy's argmax and sort are vectorised and torch's are not, and its calls cost less
        best = (scores := logits.numpy()).argmax(axis=1)
        for row, token in enumerate(best.tolist()):
            if not math.isfinite(scores.item(row, token)):
                best[row] = -1
        return torch.from_numpy(best)
    tokens = logits.argmax(dim=1)
    return tokens.where(logits.gather(1, tokens[:, None])[:, 0].isfinite(), -1)


def take_rows(tensor: torch.Tensor, rows: list[int]) -> torch.Tensor:
    """Some rows, given in rising order. All of them, or none, is no copy."""
    if len(rows) == tensor.shape[0]:
        return tensor
    if not rows:
        return tensor[:0]
    return tensor[upload(rows, torch.int64, tensor.device)]


def _adjust(logits: torch.Tensor, row: int, sequence: Sequence) -> None:
    """The repetition penalty counts the prompt too, as transformers' does; OpenAI's two count the answer."""
    params, mask, device = sequence.request.sampling, sequence.request.mask, logits.device
    if params.logit_bias:
        ids = upload(list(params.logit_bias), torch.int64, device)
        logits[row, ids] += upload(list(params.logit_bias.values()), torch.float32, device)
    if params.repetition_penalty != 1:
        ids = upload(np.unique(sequence.tokens), torch.int64, device)
        seen = logits[row, ids]
        penalty = params.repetition_penalty
        logits[row, ids] = torch.where(seen > 0, seen / penalty, seen * penalty)
    if (params.presence_penalty or params.frequency_penalty) and sequence.generated:
        answered, counts = np.unique(sequence.generated, return_counts=True)
        penalties = params.presence_penalty + params.frequency_penalty * counts
        logits[row, upload(answered, torch.int64, device)] -= upload(penalties, torch.float32, device)
    if mask is not None:
        logits[row].masked_fill_(upload(~mask.allowed(sequence.generated), torch.bool, device), -math.inf)


def _perturb(logits: torch.Tensor, sequences: list[Sequence]) -> torch.Tensor:
    """Scores whose argmax is the draw."""
    params = [sequence.request.sampling for sequence in sequences]
    logits -= logits.amax(dim=1, keepdim=True)
    logits /= _column([p.temperature for p in params], logits)
    if any(p.top_k or p.top_p < 1 for p in params):
        logits.masked_fill_(logits < _cutoff(logits, params), -math.inf)
    if any(p.min_p for p in params):
        floors = [math.log(p.min_p) if p.min_p else -math.inf for p in params]
        logits.masked_fill_(logits < _column(floors, logits), -math.inf)
    keys = [draw_key(s.request.sampling.seed, s.request.choice, len(s.tokens)) for s in sequences]
    return logits.add_(gumbel_noise(keys, logits.shape[1], logits.device))


def _cutoff(logits: torch.Tensor, params: list[SamplingParams]) -> torch.Tensor:
    """[rows, 1]: the lowest logit that top-k, and then top-p, keep."""
    vocabulary = logits.shape[1]
    limits = [min(p.top_k or vocabulary, vocabulary) for p in params]
    if logits.is_cpu:
        ranked = torch.from_numpy(-np.sort(-logits.numpy())[:, : max(limits)])
    else:
        ranked = logits.topk(max(limits)).values
    beyond = torch.arange(ranked.shape[1], device=logits.device) >= _column(limits, logits)
    probabilities = ranked.masked_fill(beyond, -math.inf).softmax(dim=1)
    # A sum may round up to 1, so a top_p of 1 becomes one that no sum reaches.
    masses = _column([p.top_p if p.top_p < 1 else 2 for p in params], logits)
    beyond[:, 1:] |= probabilities.cumsum(dim=1)[:, :-1] >= masses
    return ranked.masked_fill(beyond, math.inf).amin(dim=1, keepdim=True)


def _column(values: list[float] | list[int], like: torch.Tensor) -> torch.Tensor:
    return upload(values, torch.float32, like.device)[:, None]
