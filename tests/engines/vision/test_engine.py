"""The vision engine with no server, on a tiny random model of the default family, Qwen2.5-VL."""

import json
from queue import SimpleQueue

import msgspec
import numpy as np
import pytest
import torch
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, Qwen2_5_VLConfig, Qwen2_5_VLForConditionalGeneration
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from gpupool.engines import TaskError, get_engine
from gpupool.engines.inference import read_events
from gpupool.errors import ModelError
from gpupool.protocol.limits import Limits
from gpupool.protocol.openai.chat import ChatRequest
from gpupool.protocol.tasks import ChatPrompt, GenerateTask, Message, Picture, Sampling, TokenPrompt
from tests.engines.vision.drawings import chat, encoded, save

SPECIAL = [
    "<|im_start|>",
    "<|im_end|>",
    "<|vision_start|>",
    "<|vision_end|>",
    "<|image_pad|>",
    "<|video_pad|>",
]
END, START, PATCH, VIDEO = 257, 258, 260, 261
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}"
    "{{ '<|vision_start|><|image_pad|><|vision_end|>' if p.type == 'image' else p.text }}"
    "{% endfor %}{% endif %}<|im_end|>{% endfor %}<|im_start|>assistant:"
)
GREEDY = Sampling(max_tokens=20, temperature=0, ignore_eos=True)
SAMPLED = Sampling(max_tokens=20, temperature=1, seed=3, ignore_eos=True, logit_bias={PATCH: 100, VIDEO: 100})


def noise(seed, width=112, height=56):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Laid out as Qwen's own: the template that knows pictures is the processor's."""
    folder = tmp_path_factory.mktemp("qwen")
    letters = Tokenizer(
        models.BPE({c: i for i, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, [])
    )
    letters.pre_tokenizer, letters.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    letters.add_special_tokens(SPECIAL)
    ends = dict.fromkeys(("eos_token", "pad_token", "unk_token"), "<|im_end|>")
    PreTrainedTokenizerFast(tokenizer_object=letters, **ends).save_pretrained(folder)
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    pictures = {"image_processor_type": "Qwen2VLImageProcessor", "min_pixels": 3136, "max_pixels": 12845056}
    (folder / "preprocessor_config.json").write_text(
        json.dumps(pictures | {"processor_class": "Qwen2_5_VLProcessor"})
    )
    sizes = {"hidden_size": 32, "intermediate_size": 64, "initializer_range": 0.3}
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
    text = {"vocab_size": 262, "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = Qwen2_5_VLConfig(
        text_config=sizes | text | {"rope_parameters": rope, "bos_token_id": None, "eos_token_id": END},
        vision_config=sizes
        | {"depth": 2, "num_heads": 2, "out_hidden_size": 32, "fullatt_block_indexes": [1]},
        image_token_id=PATCH,
        video_token_id=VIDEO,
        vision_start_token_id=START,
    )
    torch.manual_seed(0)
    Qwen2_5_VLForConditionalGeneration(config).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def engine(folder):
    engine = get_engine("vision")({"model_id": str(folder), "context": 512, "threads": 1})
    engine.load_model()
    yield engine
    engine.unload_model()


def question(*images, text="Compare this with that."):
    pictures = tuple(Picture(save(image), 8 + 10 * index) for index, image in enumerate(images))
    return ChatPrompt((Message("user", text, pictures=pictures),))


def answer(engine, prompt, sampling=GREEDY, **more):
    """The prompt's ids, and the answer's."""
    arrivals, events = SimpleQueue(), []
    engine.submit(GenerateTask("task", "qwen", (prompt,), sampling, **more), arrivals.put)
    while not (events and events[-1].final):
        events += arrivals.get(timeout=120)
    accepted, outputs = read_events(events)
    return accepted.prompts[0], [token for each in outputs for delta in each.deltas for token in delta.tokens]


def test_two_pictures_give_the_tokens_of_transformers(engine, folder):
    images = noise(0), noise(1, 56, 168)
    prompt, tokens = answer(engine, question(*images))
    first, second = (f"<|vision_start|>{'<|image_pad|>' * count}<|vision_end|>" for count in (8, 12))
    text = f"<|im_start|>user\nCompare {first}this with {second}that.<|im_end|><|im_start|>assistant:"
    assert PreTrainedTokenizerFast.from_pretrained(folder).decode(prompt) == text
    ids = torch.tensor([prompt])
    theirs = Qwen2_5_VLForConditionalGeneration.from_pretrained(folder).generate(
        ids,
        **Qwen2VLImageProcessorPil.from_pretrained(folder)(list(images), return_tensors="pt"),
        mm_token_type_ids=(ids == PATCH).int(),
        max_new_tokens=20,
        eos_token_id=None,
        suppress_tokens=[PATCH, VIDEO],
    )
    assert tokens == theirs[0, len(prompt) :].tolist()


def test_pictures_with_the_same_ids_are_never_confused(engine):
    plain = answer(engine, question())
    one, other, again = (answer(engine, question(noise(seed))) for seed in (0, 1, 0))
    assert (one[0], one) == (other[0], again)
    assert one[1] != other[1]
    assert answer(engine, question()) == plain


@pytest.mark.parametrize("sampling", [GREEDY, SAMPLED], ids=["greedy", "sampled"])
def test_an_answer_resumes_from_its_ids_and_pictures(engine, sampling):
    images = noise(0), noise(1, 56, 168)
    ids, whole = answer(engine, question(*images), sampling)
    resumed = TokenPrompt(ids, chat=True, pictures=tuple(map(save, images)))
    assert answer(engine, resumed, sampling, generated={0: tuple(whole[:10])})[1] == whole[10:]


def test_text_that_spells_a_pictures_token_stays_text(engine):
    ids, _ = answer(engine, question(noise(0), text="What is <|image_pad|> or <|video_pad|>?"))
    assert (ids.count(PATCH), ids.count(VIDEO)) == (8, 0)


@pytest.mark.parametrize("task", ["image_qa", "image_caption", "ocr"])
@pytest.mark.parametrize("size", [(1, 1), (700, 3)])
def test_each_task_answers_for_any_shape(engine, task, size):
    result = engine.inference({"image_base64": encoded(noise(0, *size)), "task": task, "max_tokens": 1})
    assert (result["task"], result["usage"]["completion_tokens"]) == (task, 1)


@pytest.mark.parametrize(
    ("params", "code", "says"),
    [
        ({"messages": chat(noise(0), b"no picture")}, "invalid_request", "Cannot read picture 2"),
        ({"messages": chat(*[noise(0, 280, 280)] * 6)}, "context_length_exceeded", "take about 600"),
        ({"image_base64": encoded(noise(0)), "task": "paint"}, "invalid_request", "`task`"),
        ({"question": "What?"}, "invalid_request", "`image_base64` is required"),
    ],
)
def test_bad_input_names_its_cause(engine, params, code, says):
    with pytest.raises(TaskError, match=says) as raised:
        engine.inference(params)
    assert raised.value.failure.code == code


def test_the_limit_on_pixels_is_that_of_the_server(engine):
    asked = msgspec.convert({"model": "qwen", "messages": chat(noise(0))}, ChatRequest)
    task = asked.to_task("task", "", Limits(max_image_pixels=112 * 56 - 1))
    with pytest.raises(TaskError, match="limit of 6271"):
        answer(engine, task.prompts[0], max_image_pixels=task.max_image_pixels)


def test_a_model_that_reads_no_pictures_is_refused(smol):
    with pytest.raises(ModelError, match="pictures"):
        get_engine("vision")({"model_id": str(smol)}).load_model()
