"""Images become the tokens and embeddings that transformers makes of them, or a clear refusal."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image

import tiny_vision
from inprocess import engine_for
from mortice.errors import MorticeError, RequestError
from mortice.models.weights import RandomWeights, StoredWeights
from mortice.server import image_sources
from tiny_vision import data_url, file_of, front, picture


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    tiny_vision.make(made := tmp_path_factory.mktemp("idefics3"))
    return made


@pytest.fixture(scope="module")
def take(folder):
    return front(folder).take


@pytest.mark.parametrize(
    ("family", "layout"),
    [*((one, "saved") for one in tiny_vision.FAMILIES), ("llava_next", "modules"), ("llava_next", "2024")],
)
def test_tokens_and_embeddings_are_transformers(tmp_path, family, layout):
    model, processor = tiny_vision.make(tmp_path, family, save_original_format=layout != "modules")
    if layout == "2024":
        moves = {"language_model": "language_model.model", "vision_tower": "vision_tower.vision_model"}
        old = {"language_model.lm_head.weight": model.lm_head.weight}
        for name, tensor in model.model.state_dict().items():
            old[moves.get(first := name.split(".")[0], first) + name.removeprefix(first)] = tensor
        old["vision_tower.vision_model.embeddings.position_ids"] = torch.arange(17)[None]
        safetensors.torch.save_file(old, tmp_path / "model.safetensors")
        both = json.loads((tmp_path / "processor_config.json").read_text())
        (tmp_path / "preprocessor_config.json").write_text(json.dumps(both["image_processor"]))
        (tmp_path / "processor_config.json").unlink()
    ours = front(tmp_path)
    weights = StoredWeights(ours.checkpoint.weight_files(), ours.description.names, print)
    encode = ours.family.build_image_encoder(ours.description, weights, torch.float32, "cpu")
    assert engine_for(tmp_path).plan.facts.family == family  # which reads every weight, by its name
    text = model.model.language_model if family == "llava_next" else model.model.text_model
    assert ours.description.image_parameters == model.model.num_parameters() - text.num_parameters()

    sizes = [(1, 1), (200, 1), (1, 200), (16, 16), *np.random.default_rng(0).integers(1, 90, (8, 2))]
    for first, second in zip(sizes[::2], sizes[1::2], strict=True):
        content = ["Compare", picture(*first), picture(*second, seed=1), "\nthese."]
        prompt, images = ours.expand(tiny_vision.chat(*content)[0]["content"])
        made = tiny_vision.inputs(processor, *content)
        assert prompt == made["input_ids"][0].tolist()
        with torch.inference_mode():
            expected = model(**made, output_hidden_states=True).hidden_states[0][0]
        for image in images:
            found = encode(safetensors.torch.load(image.inputs))
            torch.testing.assert_close(found, expected[image.positions], atol=1e-4, rtol=0)
    assert ours.expand("No image.") == (tiny_vision.inputs(processor, "No image.").input_ids[0].tolist(), [])

    random = RandomWeights(torch.bfloat16, "cpu")
    encode = ours.family.build_image_encoder(ours.description, random, torch.bfloat16, "cpu")
    found = encode(safetensors.torch.load(image.inputs))
    assert found.shape == (len(image.positions), 96) and found.dtype == torch.bfloat16
    assert found.isfinite().all()


def test_the_digest_is_of_what_the_model_sees(folder, take):
    image = picture()
    digest = take(data_url(image)).digest
    assert take(data_url(picture(seed=1))).digest != digest
    assert take(data_url(file_of(image, "WEBP", lossless=True))).digest == digest
    assert front(folder).expand([{"type": "image", "image": image}])[1][0].digest == digest
    url = data_url(image)
    assert take("DATA:image/PNG;BASE64," + url[22:98] + "\r\n" + url[98:]).digest == digest

    (exif := Image.Exif())[0x0112] = 6  # shown a quarter turn clockwise from how it is stored
    assert take(data_url(file_of(image.rotate(90, expand=True), exif=exif))).digest == digest
    grey = image.convert("L")
    deep = Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    assert take(data_url(deep)).digest == take(data_url(grey.convert("RGB"))).digest
    clear, white = Image.new("RGBA", (9, 9)), Image.new("RGB", (9, 9), "white")
    assert take(data_url(clear)).digest == take(data_url(white)).digest


@pytest.mark.parametrize(
    ("make_url", "said"),
    [
        (lambda: "data:image/png,abc", "must have the form"),
        (lambda: "data:image/png;base64,a$b", "not valid base64"),
        (lambda: data_url(b"words"), "none of PNG"),
        (lambda: data_url(file_of(picture(), "TIFF")), "none of PNG"),
        (lambda: data_url(file_of(picture())[:900]), "damaged"),
        (lambda: data_url(bytes(20 * 2**20 + 1)), "larger than 20 MiB"),
        (lambda: data_url(Image.new("1", (8000, 7000))), "8000×7000 must have from 1 to 50,000,000 pixels"),
        (lambda: data_url(Image.new("1", (14000, 14000))), "more than 50,000,000 pixels"),
        (lambda: data_url(picture(201, 1)), "200 times as long"),
        (lambda: "picture.png", "must begin with data:"),
        (lambda: "http://[", "not valid"),
    ],
)
def test_a_bad_image_is_refused(take, make_url, said):
    with pytest.raises(RequestError, match=said):
        take(make_url())


def test_bad_content_is_refused(folder):
    expand, part = front(folder).expand, {"type": "image_url", "image_url": data_url(picture())}
    for content, context, said in [
        ([part] * 17, 4096, "may have 16 images, not 17"),
        ([part] * 3, 60, "more tokens than the context of 60"),
        ([{"type": "input_audio"}], 99, "parts of type text and image_url"),
        ([{"type": "image_url", "image_url": {"url": 3}}], 99, "parts of type text and image_url"),
        ([part, {"type": "text", "text": "<image>"}], 99, "2 places for 1 images"),
    ]:
        with pytest.raises(RequestError, match=said):
            expand(content, context)


@pytest.fixture
def hosts():
    """Two servers on loopback, and the paths that each was asked for."""
    over = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.asked.append(self.path)
            place = {"/moved": "/a.png", "/loop": "/loop", "/away": f"http://{made[1].host}/a.png"}
            self.send_response(302 if self.path in place else 404 if self.path == "/gone" else 200)
            self.send_header("Location", place.get(self.path, ""))
            self.end_headers()
            if self.path == "/slow":
                over.wait(5)
            self.wfile.write(bytes(5001) if self.path == "/large" else file_of(picture()))

    made = [ThreadingHTTPServer(("127.0.0.1", 0), Handler) for _ in range(2)]
    for server in made:
        server.asked, server.host = [], f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    yield made
    over.set()
    for server in made:
        server.shutdown()
        server.server_close()


def test_only_listed_hosts_are_asked(folder, take, hosts, monkeypatch):
    listed, other = hosts
    with pytest.raises(RequestError, match="--image-hosts does not list"):
        take(f"http://{listed.host}/a.png")
    with pytest.raises(RequestError, match="--image-hosts does not list"):
        front(folder, image_hosts="127.0.0.1").take(f"http://{listed.host}/a.png")
    assert not listed.asked

    fetch = front(folder, image_hosts=listed.host).take
    monkeypatch.setenv("http_proxy", f"http://{other.host}")
    monkeypatch.setenv("no_proxy", "")
    monkeypatch.setattr(image_sources, "MAX_BYTES", 5000)
    assert fetch(f"HTTP://{listed.host}/moved").digest == take(data_url(picture())).digest
    for url, said in {
        f"{other.host}/a.png": f"names '{other.host}'",
        f"{listed.host}@{other.host}/a.png": f"names '{other.host}'",
        f"{listed.host}/away": f"redirects to '{other.host}'",
        f"{listed.host}/loop": "redirects more than 3 times",
        f"{listed.host}/gone": "with 404",
        f"{listed.host}/large": "larger than",
    }.items():
        with pytest.raises(RequestError, match=said):
            fetch(f"http://{url}")
    monkeypatch.setattr(image_sources, "FETCH_SECONDS", 0.2)
    with pytest.raises(RequestError, match="not fetched within"):
        fetch(f"http://{listed.host}/slow")
    assert not other.asked


@pytest.mark.parametrize("host", ["https://pictures.test", "*", "pictures.test:port"])
def test_a_host_is_a_name_and_a_port(host):
    with pytest.raises(MorticeError, match="takes HOST or HOST:PORT"):
        image_sources.Fetcher([host])
