"""Speech of any length whose words are known, from espeak-ng."""

import io
import random
import re
import shutil
import subprocess
import wave

from gpupool.errors import GpupoolError

_RATE = 22_050  # espeak-ng's
_SLOTS = (
    "Yesterday,|This morning,|After dinner,|Last summer,|On Monday,|Every evening,|Before the storm,|Later,",
    "the teacher|my brother|our doctor|a young woman|the old farmer|the president|her mother|the manager",
    "carried|painted|discovered|opened|photographed|repaired|delivered|remembered|described|wanted",
    "a yellow bicycle|the heavy table|seven letters|another window|an expensive computer|the little garden",
    "near the station.|behind the hospital.|in the city.|at the university.|beside the river.|at home.",
)


def recording(seconds: float, seed: int = 0) -> tuple[bytes, str]:
    """A WAV file of about that length, with a short pause after each sentence, and its text."""
    if shutil.which("espeak-ng") is None:
        raise GpupoolError("The speech comes from espeak-ng, which is not on PATH: install it first")
    chance, sound, sentences = random.Random(seed), bytearray(), []
    while len(sound) < 2 * _RATE * seconds:
        sentences.append(" ".join(chance.choice(slot.split("|")) for slot in _SLOTS))
        command = ["espeak-ng", "-v", "en-us", "-s", "150", "--stdout", sentences[-1]]
        with wave.open(io.BytesIO(subprocess.run(command, capture_output=True, check=True).stdout)) as said:
            sound += said.readframes(60 * _RATE) + bytes(2 * int(chance.uniform(0.1, 0.9) * _RATE))
    file = io.BytesIO()
    with wave.open(file, "wb") as out:
        out.setparams((1, 2, _RATE, 0, "NONE", ""))
        out.writeframes(sound)
    return file.getvalue(), " ".join(sentences)


def word_error_rate(said: str, heard: str) -> float:
    """Words changed, missed or added, for each word said."""
    wanted, found = (re.findall(r"\w+", text.lower()) for text in (said, heard))
    costs = list(range(len(found) + 1))
    for row, word in enumerate(wanted, 1):
        above, costs = costs, [row]
        for column, other in enumerate(found):
            costs.append(min(above[column] + (word != other), above[column + 1] + 1, costs[-1] + 1))
    return costs[-1] / len(wanted)
