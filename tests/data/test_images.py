import io
import os

import numpy as np
import pytest
from PIL import Image

from shardwise import InputError
from shardwise.rl.data import images
from shardwise.rl.data.examples import Example
from shardwise.rl.data.lengths import Limit, fit
from shardwise.rl.data.prompts import Processor, Renderer
from shardwise.rl.data.settings import DataSettings
from shardwise.rl.model.vision import Vision
from tests.data.test_conversations import as_json, as_parquet, examples_of, rendered, text, tokenizer_with, user

WHITE, BLACK = [255] * 3, [0] * 3


def saved(image, kind="png", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def row_of(pixels, dtype=np.uint8):
    return Image.fromarray(np.array([pixels], dtype))


def with_palette():
    image = row_of([0, 1])
    image.putpalette([0, 0, 0, 0, 0, 0])
    return image


@pytest.mark.parametrize(
    ("data", "pixels"),
    [
        (saved(row_of([[0, 0, 0, 0], [0, 0, 0, 255], [0, 0, 0, 128]])), [WHITE, BLACK, [127] * 3]),
        (saved(row_of([[0, 0], [0, 255]])), [WHITE, BLACK]),
        (saved(with_palette(), transparency=0), [WHITE, BLACK]),
        (saved(row_of([[1, 2, 3], BLACK]), transparency=(1, 2, 3)), [WHITE, BLACK]),
        (saved(row_of([0, 100 * 257, 65535], np.uint16)), [BLACK, [100] * 3, WHITE]),
        (saved(row_of([0, 7], np.uint16), transparency=7), [BLACK, WHITE]),
        (saved(row_of([0, 0.2, 1], np.float32), "tiff"), [BLACK, [51] * 3, WHITE]),
        (saved(row_of([[9, 8, 7]])), [[9, 8, 7]]),
    ],
    ids=["rgba", "grey-alpha", "palette", "colour-key", "16-bit", "16-bit-key", "float", "rgb"],
)
def test_an_image_is_decoded_as_a_viewer_shows_it(data, pixels):
    images.check(data, "row 1")
    assert np.asarray(images.decode(data)).tolist() == [pixels]


@pytest.mark.parametrize("kind", ["png", "jpeg"])
def test_an_image_is_measured_upright(kind):
    exif = Image.Exif()
    exif[0x0112] = 6
    data = saved(Image.new("RGB", (40, 16)), kind, exif=exif)
    assert images.check(data, "row 1") == images.decode(data).size == (16, 40)


@pytest.mark.parametrize("kind", ["png", "jpeg", "webp", "gif"])
def test_a_cut_image_is_found_at_the_start(kind):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64, 3), dtype=np.uint8))
    data = saved(noise, kind)
    with pytest.raises(InputError, match="row 1: cannot read the image: it is not a whole image file"):
        images.check(data[: len(data) * 3 // 4], "row 1")


def test_a_pipe_is_no_image(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(InputError, match="it is not a file"):
        images.check(tmp_path / "pipe", "row 1")


@pytest.mark.parametrize("write", [as_json, as_parquet])
@pytest.mark.parametrize("template", ["qwen2_5_vl", "gemma3", "idefics3", "llava_next"])
def test_images_keep_their_places(tmp_path, write, template):
    parts = [{"type": "image", "path": "own.png"}, text("or"), {"type": "image", "detail": "auto"}, text("?")]
    rows = [{"prompt": [user(parts)], "images": ["listed.png"]}, {"prompt": [user([text("none")])]}]
    examples, tokenizer = examples_of(tmp_path, rows, write), tokenizer_with(template)
    assert [[path.name for path in each.images] for each in examples] == [["own.png", "listed.png"], []]
    assert rendered(tokenizer, examples, Processor(print)) == [
        tokenizer.apply_chat_template(row["prompt"], tokenize=False, add_generation_prompt=True) for row in rows
    ]


@pytest.mark.parametrize(
    ("template", "message"),
    [("smollm2", "failed"), ("{{ messages[0].content }}", "takes only text"), ("nothing else", "leaves out an image")],
)
def test_a_template_must_show_every_image(tmp_path, template, message):
    examples = examples_of(tmp_path, [{"prompt": "what?", "images": ["a.png"]}])
    with pytest.raises(InputError, match=f"line 1: the chat template.* {message}"):
        rendered(tokenizer_with(template), examples, Processor(print))


def test_an_image_token_without_an_image_is_found_far_into_a_file(tiny):
    vision = Vision(tiny("qwen2_5_vl"), {})
    renderer = Renderer(vision.processor.tokenizer, DataSettings(["p"]), Processor(vision.expand, [49]))
    examples = [*[Example("", "a", None, {})] * 1100, Example("last", "<|image_pad|>", None, {})]
    with pytest.raises(InputError, match=r"last: .* has the image token"):
        fit(examples, renderer, Limit(1000, "the test"), "refuse")
