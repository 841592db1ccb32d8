"""Other people's clients on a real pool, each from its own environment. See docs/clients.md."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.clients.setting import ENVIRONMENTS, NO_CALLING_OUT, opt_in
from tests.end_to_end.launch import launch

pytestmark = opt_in

QUIZ = [
    ("The capital of France is", ["Paris", "Rome", "a cheese"]),
    ("Water freezes at zero degrees", ["Celsius", "Fahrenheit", "of freedom"]),
    ("The author of Hamlet is", ["William Shakespeare", "Jane Austen", "Hamlet"]),
    ("Seventeen times three is", ["fifty-one", "twenty", "three"]),
    ("Zürich lies in", ["Switzerland", "Österreich", "日本"]),
    ("The largest moon of Neptune is", ["Triton", "Titan", "the Moon"]),
]


@pytest.fixture(scope="module")
def up(smol, tmp_path_factory):
    with launch(tmp_path_factory.mktemp("up"), "--model", smol) as up:
        yield up.wait_ready()


def run(client, folder, *words, **variables):
    python = ENVIRONMENTS / client / "bin" / "python"
    env = NO_CALLING_OUT | {"HOME": str(folder), "PATH": os.defpath} | variables
    done = subprocess.run([python, *words], cwd=folder, env=env, capture_output=True, text=True, timeout=500)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("case", ["langchain", "agents chat", "agents responses", "litellm"])
def test_a_tool_round_trip(up, tmp_path, case):
    client, *route = case.split()
    program = Path(__file__).parent / "programs" / f"with_{client}.py"
    texts = ("What is the weather in Oslo?", "Heavy snow, minus 12 degrees")
    printed = run(client, tmp_path, program, up.url, up.key, up.model, *texts, *route)
    asked, answer = json.loads(printed.splitlines()[-1])
    assert asked == ["Oslo"]
    assert "snow" in answer


def write_tasks(folder):
    """One task that ranks given answers, and one that generates."""
    data = folder / "quiz.jsonl"
    data.write_text("".join(json.dumps({"start": start, "ends": ends}) + "\n" for start, ends in QUIZ))
    common = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}},
        "test_split": "test",
        "doc_to_text": "start",
    }
    tasks = {
        "rank": {"output_type": "multiple_choice", "doc_to_choice": "ends", "doc_to_target": 0},
        "write": {
            "output_type": "generate_until",
            "doc_to_target": " {{ends[0]}}",
            "generation_kwargs": {"until": [".", ","], "max_gen_toks": 8, "do_sample": False},
        },
    }
    for name, task in tasks.items():
        (folder / f"{name}.yaml").write_text(json.dumps({"task": name} | common | task))


def evaluate(folder, kind, arguments, **variables):
    """Each task's scores, and the model's replies."""
    flags = ["--model", kind, "--model_args", arguments, "--device", "cpu", "--tasks", "rank,write"]
    flags += ["--include_path", ".", "--output_path", kind, "--log_samples"]
    run("lm-eval", folder, "-m", "lm_eval", *flags, **variables)
    scores = json.loads(next((folder / kind).rglob("results*.json")).read_text())["results"]
    files = [next((folder / kind).rglob(f"samples_{task}*")) for task in ("rank", "write")]
    ranked, written = (
        [json.loads(line)["filtered_resps"] for line in file.read_text().splitlines()] for file in files
    )
    return scores, [float(logprob) for replies in ranked for logprob, _ in replies], written


def test_lm_eval_scores_as_it_does_through_transformers(up, smol, tmp_path):
    write_tasks(tmp_path)
    scores, logprobs, written = evaluate(tmp_path, "hf", f"pretrained={smol},dtype=float32")
    served = f"base_url={up.url}/completions,model={up.model},tokenizer={smol}"
    ours = evaluate(tmp_path, "local-completions", served, OPENAI_API_KEY=up.key)
    assert len(logprobs) == 3 * len(QUIZ)
    assert ours == (scores, pytest.approx(logprobs, abs=1e-3), written)
