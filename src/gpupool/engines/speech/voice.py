"""Finds where someone speaks, with the weights and the rules of Silero's voice detector."""

from importlib.resources import files
from typing import NamedTuple

import torch
from safetensors.torch import load
from torch import nn
from torch.nn import functional

from gpupool.engines.speech.audio import RATE, Samples

_FRAME = 512  # samples that get one score
_CONTEXT = 64  # samples that it sees before them
_FRAMES_AT_ONCE = 512
_LEVEL, _MAX_GAIN = 0.25, 100  # it misses quiet speech, so such frames are turned up to this peak
_STRIDES = {"conv1": 1, "conv2": 2, "conv3": 2, "conv4": 1}


class Span(NamedTuple):
    """Samples from `start` up to `end`."""

    start: int
    end: int


class VoiceDetector:
    """Scores many frames at once. The package's own torch model takes one a call, ten times as slowly."""

    def __init__(self) -> None:
        threads = torch.get_num_threads()
        import silero_vad  # it sets torch's threads to one

        torch.set_num_threads(threads)
        self._find_spans = silero_vad.get_speech_timestamps_from_probs
        self._weights = load((files(silero_vad) / "data" / "silero_vad_16k.safetensors").read_bytes())
        self._memory = nn.LSTM(128, 128)
        names = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
        self._memory.load_state_dict({f"{name}_l0": self._weights[f"lstm_cell.{name}"] for name in names})

    def spans(self, sound: Samples, longest: int) -> list[Span]:
        """In order, with a margin, and cut at a pause where one would pass `longest` samples."""
        found = self._find_spans(
            self.scores(sound).tolist(),
            min_speech_duration_ms=150,  # a "no" is speech
            max_speech_duration_s=(longest - 2 * _FRAME) / RATE,
            min_silence_duration_ms=250,
            speech_pad_ms=250,
            audio_length_samples=len(sound),
        )
        return [Span(span["start"], span["end"]) for span in found]

    @torch.inference_mode()
    def scores(self, sound: Samples) -> torch.Tensor:
        """For each frame, the probability that it holds speech."""
        weights = self._weights
        padded = functional.pad(torch.from_numpy(sound), (_CONTEXT, -len(sound) % _FRAME))
        scores, state = [], None
        for frames in padded.unfold(0, _CONTEXT + _FRAME, _FRAME).split(_FRAMES_AT_ONCE):
            gain = (_LEVEL / frames.abs().amax()).clamp(1, _MAX_GAIN)
            windows = functional.pad(frames * gain, (0, _CONTEXT), "reflect").unfold(1, 256, 128)
            x = torch.hypot(*functional.linear(windows, weights["stft_conv.weight"][:, 0]).mT.chunk(2, dim=1))
            for name, stride in _STRIDES.items():
                x = functional.conv1d(x, weights[f"{name}.weight"], weights[f"{name}.bias"], stride, 1).relu()
            x, state = self._memory(x[:, :, 0], state)
            scores.append(x.relu() @ weights["final_conv.weight"].flatten() + weights["final_conv.bias"])
        return torch.cat(scores).sigmoid()
