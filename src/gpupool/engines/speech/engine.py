"""Loads a Whisper model, and serves transcriptions with it."""

import logging
import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
from transformers import WhisperConfig as Architecture

from gpupool.config.engines import WhisperConfig
from gpupool.engines.oneshot.engine import OneShotEngine
from gpupool.engines.oneshot.model import OneShotModel, Run
from gpupool.engines.speech.network import Cache, Weights, Whisper
from gpupool.engines.speech.transcription import Listener, Transcription
from gpupool.engines.speech.vocabulary import Vocabulary
from gpupool.engines.speech.voice import VoiceDetector
from gpupool.errors import ModelError
from gpupool.modelspec.files import read_object
from gpupool.protocol.events import TaskError
from gpupool.protocol.media import SpeechTask
from gpupool.runtime.checkpoint import Checkpoint
from gpupool.runtime.cpu.library import KernelsUnavailable, load_kernels
from gpupool.runtime.cpu.linear import PackedLinear
from gpupool.runtime.device import CPU
from gpupool.runtime.modules import MatrixFactory, TorchMatrix

log = logging.getLogger(__name__)

_MAX_BATCH = 16  # pieces
# For a batch's keys and values, unless one piece needs more. A piece of whisper-large takes 0.3 GB on a card.
_CPU_CACHE_BYTES, _CARD_CACHE_BYTES = 2**30, 5 * 2**30


class _Speech(OneShotModel[SpeechTask]):
    """Recordings take turns, a batch each, so that a long one does not hold up a short one."""

    task_type = SpeechTask
    max_batch = 2

    def __init__(self, listener: Listener, *, tuned: bool) -> None:
        self.kernels = "tuned" if tuned else "plain"
        self._listener = listener
        self._begun: dict[Run[SpeechTask], Transcription] = {}  # the one that has waited longest comes first

    def step(self, runs: Sequence[Run[SpeechTask]]) -> None:
        self._begun = {run: work for run, work in self._begun.items() if not run.over}
        turns = [run for run in runs if run not in self._begun] + [run for run in self._begun if run in runs]
        run = turns[0]
        try:
            work = self._begun.pop(run, None) or Transcription(self._listener, run.task, run.progress)
            transcript = work.advance()
        except TaskError as error:  # it would fail alone too
            return run.emit(error.failure)
        if transcript is None:
            self._begun[run] = work
        else:
            run.finish(transcript)


class WhisperEngine(OneShotEngine[WhisperConfig]):
    job_type = "whisper"
    keys_type = WhisperConfig

    def _load(self, folder: Path, device: torch.device) -> _Speech:
        stated = read_object(folder / "config.json")
        if (family := stated.get("model_type")) != "whisper":
            raise ModelError(f"{self.config['model_id']} is a {family} model. Name a Whisper one.")
        config = Architecture.from_dict(stated)
        vocabulary, checkpoint = Vocabulary(folder, config), Checkpoint(folder)
        stored = checkpoint.dtype if self.keys.dtype == "auto" else getattr(torch, self.keys.dtype)
        if device != CPU and self.keys.dtype == "auto" and stored == torch.float32:
            stored = torch.float16  # as Whisper was trained
        dtype = torch.float32 if device == CPU else stored
        size = sum(map(math.prod, checkpoint.shapes.values())) * stored.itemsize
        room = self._room(device) - size
        cache = min(room // 2, _CPU_CACHE_BYTES if device == CPU else _CARD_CACHE_BYTES)
        batch = min(max(cache // Cache.row_bytes(config, dtype), 1), _MAX_BATCH)
        packed = self._packed(device)
        matrices = packed or partial(TorchMatrix, device=device, dtype=dtype)
        network = Whisper(config, Weights(checkpoint, matrices, stored, dtype, device))
        return _Speech(Listener(network, vocabulary, VoiceDetector(), batch), tuned=packed is not None)

    def _packed(self, device: torch.device) -> MatrixFactory | None:
        if device == CPU:
            try:  # their threads end with the last matrix
                return partial(PackedLinear, load_kernels(self.keys.threads or torch.get_num_threads()))
            except KernelsUnavailable as error:
                log.warning("Running on torch alone, which is slower. %s", error)
        return None
