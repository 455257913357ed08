"""Images from each interface to the model, against transformers."""

import anthropic
import openai
import pytest
import requests

import manual
import tiny_vision
from live import serving
from mortice import LLM, SamplingParams

PICTURE = tiny_vision.picture()
WORDS = "What is here?"


@pytest.fixture(scope="module")
def vision(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vision")
    model, processor = tiny_vision.make(folder, "llava_next")
    made, tokens = tiny_vision.inputs(processor, PICTURE, WORDS), []
    for _ in range(6):
        tokens.append(int(tiny_vision.logprobs_after(model, made, tokens)[-1].argmax()))
    return folder, made["input_ids"].shape[1], processor.decode(tokens, skip_special_tokens=True)


def test_each_dialect_shows_the_model_the_same_image(vision, tmp_path, monkeypatch):
    folder, length, text = vision
    url, greedy = tiny_vision.data_url(PICTURE), {"model": "tiny", "extra_body": {"temperature": 0}}
    with serving(folder, folder) as server:

        def chat(*content):
            return server.client.chat.completions.create(
                messages=tiny_vision.chat(*content), max_tokens=6, **greedy
            )

        reply = chat(PICTURE, WORDS)
        assert (reply.choices[0].message.content, reply.usage.prompt_tokens) == (text, length)
        assert chat(tiny_vision.picture(seed=1), WORDS).choices[0].message.content != text
        # Were it a placeholder, the prompt would have two for one image.
        assert chat(PICTURE, WORDS + "<image>").usage.prompt_tokens > length + 1
        assert chat("<ima", "ge>").usage.prompt_tokens < length
        with pytest.raises(openai.BadRequestError, match="image"):
            chat(b"no picture")

        parts = [
            {"type": "input_image", "image_url": url, "detail": "auto"},
            {"type": "input_text", "text": WORDS},
        ]
        reply = server.client.responses.create(
            input=[{"role": "user", "content": parts}], max_output_tokens=6, **greedy
        )
        assert reply.output_text == text

        source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
        turns = [
            {
                "role": "user",
                "content": [{"type": "image", "source": source}, {"type": "text", "text": WORDS}],
            }
        ]
        messages = anthropic.Anthropic(base_url=server.url, api_key="key").messages
        assert messages.create(messages=turns, max_tokens=6, **greedy).content[0].text == text
        assert messages.count_tokens(messages=turns, model="tiny").input_tokens == length

        reply = requests.post(f"{server.url}/generate", json={"inputs": f"![]({url}){WORDS}"})
        assert (reply.status_code, "cannot hold an image" in reply.text) == (422, True)

        monkeypatch.chdir(tmp_path)
        PICTURE.save("picture.png")
        exec(*manual.examples("images.md"), {"client": server.client, "model": "tiny"})


def test_the_python_api_takes_images_and_constraints(vision):
    messages = [
        {"role": "user", "content": [{"type": "image", "image": PICTURE}, {"type": "text", "text": WORDS}]}
    ]
    params = [SamplingParams(max_tokens=6, temperature=0), SamplingParams(choice=["a cat", "a dog"])]
    with LLM(vision[0], device="cpu") as llm:
        free, chosen = llm.chat([messages, messages], params)
    assert free.text == vision[2]
    assert chosen.text in ("a cat", "a dog")
