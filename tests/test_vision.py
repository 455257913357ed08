"""Models that take images give transformers' results through the engine."""

import json

import pytest
import torch
import transformers
from PIL import Image, ImageDraw

import tiny_vision
from inprocess import complete, engine_for
from mortice.engine.messages import Request
from mortice.server.checkpoint import Checkpoint
from mortice.settings import Settings
from tiny_vision import picture

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def request_for(front, *content, **fields):
    prompt, images = front.expand(tiny_vision.chat(*content)[0]["content"])
    return Request(prompt=prompt, images=images, **fields)


@pytest.mark.parametrize("family", tiny_vision.FAMILIES)
def test_logprobs_are_transformers(tmp_path, family):
    model, processor = tiny_vision.make(tmp_path, family)
    front, engine = tiny_vision.front(tmp_path), engine_for(tmp_path, max_batch_tokens=13)
    # transformers would take a sampled placeholder for part of an image.
    fields = {
        "max_tokens": 8,
        "temperature": 1.0,
        "logprobs": 0,
        "logit_bias": {processor.image_token_id: -100.0},
    }

    def run(*chats, **more):
        requests = [request_for(front, *chat, id=i, **fields, **more) for i, chat in enumerate(chats)]
        for chat, done in zip(chats, completions := complete(engine, requests), strict=True):
            made, reported = tiny_vision.inputs(processor, *chat), done.prompt_logprobs + done.logprobs
            rows = tiny_vision.logprobs_after(model, made, done.token_ids)[-len(reported) - 1 : -1]
            errors = [abs(row[one.token_id] - one.logprob) for row, one in zip(rows, reported, strict=True)]
            assert max(errors) < 1e-3
        return requests, completions

    words, first, second = "Which of these is the larger?", picture(), picture(20, 50, seed=1)
    (pair, *_), _ = run([words, first, second, words], [second, words], [words], prompt_logprobs=0)
    assert len(pair.images[0].positions) > 13  # so no chunk holds all of it

    (same, other), (again, changed) = run(
        [words, first, second, words], [words, first, picture(20, 50, 2), words]
    )
    assert same.prompt == other.prompt
    page = engine.plan.context.page_size
    assert again.cached_tokens == (len(same.prompt) - 1) // page * page
    assert changed.cached_tokens == same.images[1].positions[0] // page * page < again.cached_tokens


def test_smolvlm_gives_transformers_greedy_text(tmp_path, longest_edge=512):
    """At its own `longest_edge` of 2048, the model takes thirteen tiles in place of one."""
    checkpoint = Checkpoint(Settings(model=SMOLVLM))
    checkpoint.weight_files()
    for file in checkpoint.folder.iterdir():
        (tmp_path / file.name).symlink_to(file)
    settings = json.loads((file := tmp_path / "preprocessor_config.json").read_text())
    file.unlink()
    file.write_text(json.dumps(settings | {"size": {"longest_edge": longest_edge}}))
    image = Image.new("RGB", (320, 240), "white")
    ImageDraw.Draw(image).ellipse((90, 50, 230, 190), "red")
    chat = image, "Describe the image."

    processor = transformers.AutoProcessor.from_pretrained(tmp_path)
    model = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path, dtype=torch.float32)
    made = tiny_vision.inputs(processor, *chat)
    expected = model.generate(**made, max_new_tokens=12, do_sample=False)[
        0, made.input_ids.shape[1] :
    ].tolist()
    del model

    request = request_for(tiny_vision.front(tmp_path), *chat, id=0, max_tokens=len(expected))
    assert request.prompt == made.input_ids[0].tolist()
    [done] = complete(engine_for(tmp_path, dtype="float32"), [request])
    assert done.token_ids == expected and len(expected) > 5
    assert "red" in processor.decode(done.token_ids).lower()
