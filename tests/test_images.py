"""Images: from files as people have them, through the processor and the tower, into each protocol's prompt."""

import base64
import io
import json
import shutil
import struct
import zlib

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import adjudge
from adjudge import ModelError, RequestError, TooLongError
from adjudge.decider import begin
from adjudge.images.decoding import Original
from adjudge.images.processor import Processor
from adjudge.images.sources import Source
from adjudge.kernels.cpu.encoder import CpuEncoderKernels
from adjudge.schema import as_request
from benchmarks.workloads import WIDE
from tests.checkpoints import edit_json
from tests.conftest import QUESTIONS, STATE, largest_difference, run_cli
from tests.test_protocols import protocol_for

BLOCK = "<|vision_start|>" + "<|image_pad|>" * 4 + "<|vision_end|>"  # of a 64 x 64 image


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def data_url(image):
    return "data:image/png;base64," + base64.b64encode(saved(image)).decode()


def claiming(width, height):
    """A PNG whose header states a size."""
    data = saved(noise(8, 8))
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


REFUSED = {
    "truncated": (saved(noise(200, 200), "JPEG")[:3000], "corrupt"),
    "text": (b"hello", "not a readable image"),
    "empty": (b"", "not a readable image"),
    "postscript": (saved(noise(8, 8), "EPS"), "not a readable image"),
    "oversized": (claiming(10_000, 10_000), "10,000 x 10,000 pixels; the limit is 80,000,000"),
    "enormous": (claiming(60_000, 60_000), "over the limit of 80,000,000 pixels"),
    "thin": (saved(noise(402, 2)), "too thin: 402 x 2"),
    "mp4": (b"\0\0\0\x20ftypisom\0\0\2\0isomiso2avc1mp41" + bytes(100), "videos are not supported"),
    "animated": (saved(noise(8, 8), "GIF", save_all=True, append_images=[noise(8, 8, 1)]), "videos are not supported"),
}


@pytest.fixture(scope="module")
def chat(sighted):
    return adjudge.load(sighted, protocol="chat", precision="float32")


def texts(protocol, state, questions, **more):
    prompts = next(begin(protocol, as_request({"state": state, "questions": questions, **more})))
    return [protocol.tokenizer.decode(prompt.ids) for prompt in prompts]


@settings(max_examples=30)
@given(
    width=st.integers(4, 700),
    height=st.integers(4, 700),
    most=st.sampled_from([2**16, 200_000, 2**24]),
    size=st.sampled_from(["native", "native", "g256", "g448"]),
)
def test_patches_match_transformers(width, height, most, size):
    image = noise(width, height)
    [picture] = Processor(image_size=size, max_pixels=most).read([Source("", saved(image))])
    if size != "native":
        image = image.resize((int(size[1:]),) * 2, Image.Resampling.BICUBIC)
    theirs = transformers.Qwen2VLImageProcessorPil(
        size={"shortest_edge": 2**16, "longest_edge": most}, patch_size=16, image_mean=[0.5] * 3, image_std=[0.5] * 3
    )([image], return_tensors="np")
    assert theirs["image_grid_thw"].tolist() == [[1, 2 * picture.rows, 2 * picture.columns]]
    assert np.abs(np.concatenate(list(picture.patches(100))) - theirs["pixel_values"]).max() < 1e-6


@pytest.mark.parametrize("tanh", [False, True])
def test_gelu(tanh):
    x = torch.cat([torch.linspace(-12, 12, 9997), torch.tensor([-1e6, 0, 1e6])]).view(100, 100)
    expected = torch.nn.functional.gelu(x.double(), approximate="tanh" if tanh else "none").float()
    torch.testing.assert_close(CpuEncoderKernels("float32", 1).gelu(x, tanh), expected, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(("precision", "limit"), [("float32", 1e-5), ("auto", 1e-2)])
def test_the_tower_gives_the_rows_of_transformers(sighted, precision, limit):
    native, oracle = adjudge.load(sighted, precision=precision), adjudge.load(f"transformers:{sighted}")
    for size in [(20, 1500), (130, 70), (700, 600)]:
        [picture] = native.protocol.look(as_request({"state": "", "questions": WIDE, "images": [noise(*size)]}))[1]
        ours, theirs = native.engine.see(picture).rows, oracle.engine.see(picture).rows
        assert np.linalg.norm(ours - theirs) < limit * np.linalg.norm(theirs)


@pytest.mark.parametrize(("protocol", "count"), [("openjev", 1), ("h2o", 1), ("h2o", 3), ("chat", 1), ("chat", 3)])
def test_letter_protocols_agree_with_the_oracle(sighted, protocol, count):
    images = [noise(200, 90), noise(64, 300), noise(100, 100)][:count]
    actual, expected = (
        adjudge.load(name, protocol=protocol, precision="float32").decide(STATE, QUESTIONS, images=images)
        for name in (sighted, f"transformers:{sighted}")
    )
    assert largest_difference(actual, expected) < 1e-4


def test_an_image_is_encoded_once_and_the_tower_loaded_late(sighted):
    decider = adjudge.load(sighted, protocol="openjev")
    engine, image = decider.engine, noise(128, 128)
    decider.decide(STATE, QUESTIONS)
    assert engine.tower is None
    decider.decide_many([{"state": state, "questions": WIDE, "images": [image]} for state in ("one", "two")])
    decider.decide("three", WIDE, images=saved(image, "BMP"))
    assert engine.encoded_images == 1


def test_different_images_never_share_a_cache_entry(chat):
    first, second = noise(64, 128), noise(64, 128)
    second.putpixel((63, 127), (0, 0, 0))
    flat = [Image.new("RGB", size, "red") for size in ((64, 128), (128, 64))]  # the same bytes, in two shapes
    images, expected = [first, second, *flat], []
    for image in images:
        chat.engine.clear_cache()
        expected.append(chat.decide(STATE, QUESTIONS, images=image))
    assert len({response.model_dump_json() for response in expected}) == 4
    assert [chat.decide(STATE, QUESTIONS, images=image) for image in images] == expected


def test_an_image_that_was_cancelled_midway_is_answered_as_if_new(chat, monkeypatch):
    monkeypatch.setattr(chat.engine, "_block_tokens", 128)
    request = {"state": STATE, "questions": QUESTIONS, "images": [noise(512, 640)]}
    chat.engine.clear_cache()
    [fresh] = chat.stream([request])
    chat.engine.clear_cache()
    job, before = chat.submit(request), chat.engine.computed_tokens
    while chat.engine.computed_tokens < before + 100:
        chat.step()
    [(start, picture)] = job.prompts[0].pictures
    assert start < chat.engine.computed_tokens - before < start + picture.tokens
    chat.cancel(job)
    assert chat.decide_many([request]) == [fresh.result()]


def test_images_over_the_token_limit_are_refused_from_their_headers(sighted):
    cut = saved(noise(512, 640), "JPEG")[:2000]
    with pytest.raises(TooLongError, match="the images alone take 320 tokens; the limit is 300"):
        adjudge.load(sighted, max_tokens=300).decide(STATE, QUESTIONS, images=[cut])


def test_text_overtakes_a_large_image_which_can_be_cancelled(chat):
    chat.engine.clear_cache()
    request, before = {"state": STATE, "questions": QUESTIONS}, chat.engine.encoded_images
    large = chat.submit(request | {"images": [noise(640, 512)]})
    assert chat.step() == chat.step() == []
    short = chat.submit(request)
    assert chat.step() == [short]
    chat.cancel(large)
    assert chat.step() == [] and chat.engine.encoded_images == before


def test_every_way_to_give_an_image_gives_the_same_answer(chat, sighted, tmp_path):
    image, path, question = noise(90, 70), tmp_path / "my photo.PNG", {"noul": {"type": "noul", "instructions": "Red?"}}
    path.write_bytes(saved(image))
    wrapped = base64.encodebytes(saved(image)).decode()
    expected = chat.decide("", question, images=[image])
    for form in (path, str(path), saved(image), data_url(image), wrapped, Image.open(path)):
        assert chat.decide("", question, images=form) == expected
    options = "--model", sighted, "--protocol", "chat", "--precision", "float32"
    done = run_cli("decide", "--json", "--image", path, "--noul", "Red?", *options)
    assert json.loads(done.stdout)["answers"] == expected.model_dump()["answers"]


def test_a_batch_reads_a_column_of_images(chat, tmp_path):
    files = [tmp_path / name for name in ("a.png", "b.jpg")]
    for seed, file in enumerate(files):
        noise(64, 64, seed).save(file)
    (tmp_path / "rows.csv").write_text("note,photo\nsame,a.png\nsame,b.jpg\n")
    (tmp_path / "questions.json").write_text(json.dumps({"q": WIDE["q0"]}))
    options = "--model", chat.name, "--protocol", "chat", "--precision", "float32", "--output", "out.jsonl"
    done = run_cli("batch", "rows.csv", "--questions", "questions.json", "--image", "photo", *options, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    for line, file in zip((tmp_path / "out.jsonl").read_text().splitlines(), files, strict=True):
        assert str(chat.decide("same", {"q": WIDE["q0"]}, images=file).answers["q"].noul) in line


def test_a_string_in_a_request_is_never_opened(chat, tmp_path):
    (path := tmp_path / "secret.png").write_bytes(saved(noise(64, 64)))
    for name in (str(path), path.as_uri()):
        assets = [{"<a>": {"type": "image", key: name}} for key in ("data", "data_base64")]
        for extra in ({"images": [name]}, *({"assets": one} for one in assets)):
            [job] = chat.stream([{"state": "<a>", "questions": QUESTIONS, **extra}])
            assert "never opened" in str(job.error)


@pytest.mark.parametrize("kind", ["JPEG", "MPO", "WEBP", "TIFF"])
@pytest.mark.parametrize(("orientation", "turns"), [(1, 0), (3, 2), (6, 1), (8, 3)])
def test_phone_photos_come_out_upright(kind, orientation, turns):
    upright = np.zeros((64, 32, 3), np.uint8)
    upright[:32, :16] = 255
    exif = Image.Exif()
    exif[274] = orientation
    more = {"save_all": True, "append_images": [noise(8, 8)]} if kind == "MPO" else {}
    data = saved(Image.fromarray(np.rot90(upright, turns)), kind, exif=exif, **more)
    for given_as in (data, Image.open(io.BytesIO(data))):
        assert np.abs(np.asarray(Original(given_as).decode(), int) - upright).mean() < 2


def _palette():
    image = Image.new("P", (8, 8), 1)
    image.putpalette([0, 0, 0, 10, 200, 30])
    return image


@pytest.mark.parametrize(
    ("data", "colour"),
    [
        (saved(Image.new("RGBA", (8, 8), (0, 0, 0, 0))), (255, 255, 255)),
        (saved(Image.new("RGBA", (8, 8), (255, 0, 0, 128))), (255, 127, 127)),
        (saved(Image.new("LA", (8, 8), (0, 51))), (204, 204, 204)),
        (saved(Image.new("RGB", (8, 8), (1, 2, 3)), transparency=(1, 2, 3)), (255, 255, 255)),
        (saved(_palette()), (10, 200, 30)),
        (saved(_palette(), "GIF", transparency=1), (255, 255, 255)),
        (saved(Image.new("L", (8, 8), 77)), (77, 77, 77)),
        (saved(Image.new("1", (8, 8), 1)), (255, 255, 255)),
        (saved(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG"), (255, 0, 0)),
        (saved(Image.new("CMYK", (8, 8), (255, 0, 0, 0)), "TIFF"), (0, 255, 255)),
        (saved(Image.fromarray(np.full((8, 8), 100 * 257, np.uint16))), (100, 100, 100)),
        (saved(Image.fromarray(np.full((8, 8), 100 * 256, ">u2")), "TIFF"), (100, 100, 100)),
    ],
    ids=lambda value: Image.open(io.BytesIO(value)).mode if isinstance(value, bytes) else "",
)
def test_colours_come_out_right(data, colour):
    for given_as in (data, Original(data).data_url(), Original(Image.open(io.BytesIO(data))).data_url()):
        image = Original(given_as).decode()
        assert image.mode == "RGB" and np.abs(np.asarray(image, int) - colour).max() <= 1


@pytest.mark.parametrize("name", REFUSED)
def test_a_bad_image_is_refused_by_name(chat, name):
    data, message = REFUSED[name]
    with pytest.raises(RequestError, match=rf"^images\[1\]: .*{message}"):
        chat.decide(STATE, QUESTIONS, images=[noise(8, 8), data])


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"videos": ["AAAA"]}, "`videos` is not supported"),
        ({"assets": {"twice": {"type": "video", "data_base64": "AAAA"}}}, "videos and other media are not supported"),
        ({"assets": {"twice": {"type": "image"}}}, "needs data_base64"),
        ({"assets": {"<absent>": {"type": "image", "data_base64": "AAAA"}}}, "holds this placeholder"),
        ({"assets": {"": {"type": "image"}}}, "a placeholder must have"),
        ({"images": [{"url": "x"}]}, "must be base64"),
        ({"images": [b""] * 33}, "33 images; the limit is 32"),
        ({"images": [claiming(8000, 8000)] * 5}, "320,000,000 pixels together"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_refused(chat, extra, message):
    [job] = chat.stream([{"state": STATE, "questions": QUESTIONS, **extra}])
    assert isinstance(job.error, RequestError) and message in str(job.error)


def test_models_and_protocols_refuse_what_they_cannot_read(sighted, decider, tmp_path):
    image = noise(64, 64)
    with pytest.raises(RequestError, match="images: this model reads no images"):
        decider.decide(STATE, QUESTIONS, images=image)
    with pytest.raises(RequestError, match=r"state\.screenshot: this model reads no images"):
        decider.decide({"screenshot": data_url(image)}, QUESTIONS)
    with pytest.raises(RequestError, match="reads no images"):
        texts(protocol_for(sighted, "apus"), STATE, QUESTIONS, images=[image])
    with pytest.raises(RequestError, match="2 images; the protocol openjev takes 1"):
        texts(protocol_for(sighted, "openjev"), STATE, QUESTIONS, images=[image, image])
    with pytest.raises(TooLongError, match="images take 256"):
        adjudge.load(sighted, max_tokens=500).decide(STATE, QUESTIONS, images=noise(512, 512))
    with pytest.raises(RequestError, match=r"cannot read .*absent\.jpg"):
        adjudge.load(sighted).decide(STATE, QUESTIONS, images=str(tmp_path / "absent.jpg"))


@pytest.mark.parametrize("engine", ["", "transformers:"])
def test_a_broken_tower_fails_only_requests_with_images(sighted, tmp_path, engine):
    folder = shutil.copytree(sighted, tmp_path / "model")
    vision = json.loads((folder / "config.json").read_text())["vision_config"]
    edit_json(folder / "config.json", vision_config=vision | {"depth": 3})
    request = {"state": STATE, "questions": QUESTIONS}
    text, pictured = adjudge.load(f"{engine}{folder}").stream([request, request | {"images": [noise(64, 64)]}])
    assert text.response and isinstance(pictured.error, ModelError) and "lacks the tensor" in str(pictured.error)


def test_placeholders_become_marks_in_order_of_mention(chat):
    assets = {name: {"type": "image", "data": saved(noise(64, 64, n))} for n, name in enumerate(["<i>2", "<i>"])}
    question = {"type": "score", "instructions": "Is <i> like it?", "criteria": ["unlike", {"like": "<i>2"}]}
    [text] = texts(chat.protocol, ["See <i>.", "<|image_pad|>"], {"q": question}, assets=assets)
    assert f'user\n[image 1] {BLOCK}\n[image 2] {BLOCK}\nText:\n["See [image 1].", "<|image_pad|>"]' in text
    assert 'Is [image 1] like it?\n1 = unlike\n2 = {"like": "[image 2]"}' in text
    [response] = chat.decide_many([{"state": "<|image_pad|>", "questions": {"q": question}, "assets": assets}])
    assert response.answers["q"].legend["1"] == {"like": "<i>2"}


def test_both_layouts_of_openjev(sighted):
    protocol, url = protocol_for(sighted, "openjev"), data_url(noise(64, 64))
    question = {"type": "choice", "instructions": "Where?", "criteria": {"pay": "the Pay button", "wait": None}}

    def messages(state, questions={"q": question}, **more):  # noqa: B006
        whole = texts(protocol, state, questions, **more)
        return [text.removeprefix(f"<|im_start|>user\n{BLOCK}").partition("<|im_end|>")[0] for text in whole]

    plain = (
        "The screenshot shows the current screen.\nState:\n{}\n\nQuestion: Where?\nOptions:\n[A] pay: the Pay button\n"
        "[B] wait: \n\nAnswer with the letter of the best option only."
    )
    asset = {"<a>": {"type": "image", "data_base64": url.partition(",")[2]}}
    assert messages({"screenshot": url}) == messages("", images=[url]) == [plain.format("(see screenshot)")]
    assert messages("<a>", assets=asset) == messages({"image": "<a>"}, assets=asset) == messages({"screenshot": url})
    assert messages({"image": url.partition(",")[2], "page": 2}) == [plain.format('{"page": 2}')]
    assert messages({"task": "Buy", "screenshot": url, "history": ["open", {"click": 3}], "url": "x"}) == [
        'Task: Buy\nPrevious actions:\n- open\n- {"click": 3}\nContext: {"url": "x"}\n\nThe screenshot shows the '
        "current page with candidate elements marked by red letters.\n[A] the Pay button\n[B] wait\n\nWhere? Answer "
        "with the letter only."
    ]
    assert messages({"screenshot": url}, {"goal": question | {"instructions": {"goal": "Buy"}}, "q": question}) == [
        "Task: Buy\nPrevious actions:\n- (none)\n\nThe screenshot shows the current page; candidate elements:\n"
        "[A] the Pay button\n[B] wait\n\n{'goal': 'Buy'} Answer with the letter only.",
        plain.format("(see screenshot)"),
    ]
    assert BLOCK not in texts(protocol, {"image": "a long description " * 200}, {"q": question})[0]
    goals = {f"q{n}": question | {"instructions": {"goal": n}} for n in range(100)}
    with pytest.raises(TooLongError, match="each repeat the state"):
        messages({"screenshot": url, "page": "word " * 10_000}, goals)
