"""Pictures as people have them."""

import base64
import io
import json
import struct
import zlib

import numpy as np
import PIL.Image
import pyarrow
import pytest
from pyarrow import parquet

import minitune
from minitune.config.reader import read_config
from minitune.data.dataset import load_for
from minitune.data.images.files import read_image
from minitune.data.questions import find_questions
from minitune.image_ids import is_image
from minitune.weights.source import ModelSource
from tests.images.conftest import asking, picture, saying
from tests.support.jobs import write_jsonl

QUESTION = {"role": "user", "content": "Why?"}
ANSWER = saying("So.")


def as_bytes(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


A, B = as_bytes(picture(0)), as_bytes(picture(1))
URL = f"data:image/png;base64,{base64.b64encode(A).decode()}"


@pytest.fixture
def load(model_of, tmp_path):
    """`load(rows or a file's name, *overrides)` -> each example's text, and the files of its pictures."""
    (tmp_path / "pictures").mkdir()
    (tmp_path / "pictures/a.png").write_bytes(A)
    (tmp_path / "pictures/b.png").write_bytes(B)

    def load(rows, *overrides, model=None):
        path = tmp_path / rows if isinstance(rows, str) else write_jsonl(tmp_path / "rows.jsonl", rows)
        settings = {"model": {"name": str(model or model_of("gemma-3"))}, "data": {"train": str(path)}, "output": "o"}
        config = read_config(settings, overrides)
        encoder = ModelSource(config).encoder()
        load.data = load_for(config, encoder)
        found = []
        for example in load.data.train:
            text = encoder.tokenizer.decode(example.tokens.tolist()).replace("<image_soft_token>", "")
            text = text.replace("\n\n<start_of_image><end_of_image>\n\n", "[]").split("user\n")[1].split("<|end|>")[0]
            runs = encoder.images.runs_in(example.tokens)
            found.append((text, [open(run.image.path, "rb").read() for run in runs]))  # noqa: SIM115
        return found

    return load


def with_parts(*parts):
    return {"messages": [{"role": "user", "content": [*parts, {"type": "text", "text": "Why?"}]}, ANSWER]}


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [QUESTION, ANSWER], "image": "pictures/a.png"},
        {"messages": [QUESTION, ANSWER], "Images": ["pictures/a.png"]},
        {"prompt": "Why?", "completion": "So.", "image": {"path": "pictures/a.png", "bytes": None}},
        {"instruction": "Why?", "output": "So.", "image": URL},
        {
            "conversations": [{"from": "human", "value": "<image>Why?"}, {"from": "gpt", "value": "So."}],
            "images": [URL],
        },
        with_parts({"type": "image", "text": None}) | {"images": ["pictures/a.png"]},
        with_parts({"type": "image", "image": "pictures/a.png"}),
        with_parts({"type": "image", "path": "pictures/a.png"}),
        with_parts({"type": "image_url", "image_url": {"url": URL, "detail": "low"}}),
    ],
)
def test_where_a_row_may_have_its_picture(load, row):
    assert load([row]) == [("[]Why?", [A])]


def test_several_pictures_or_none(load):
    rows = [
        {"prompt": "Is <image> like <image>?", "completion": "No.", "images": ["pictures/b.png", "pictures/a.png"]},
        {"prompt": "Twice.", "completion": "Yes.", "images": ["pictures/a.png"] * 2},
        {"prompt": "What does <image> mean?", "completion": "A tag.", "images": []},
        {"prompt": "And <start_of_image>?", "completion": "Another.", "images": ["pictures/a.png"]},
    ]
    assert load(rows) == [
        ("Is [] like []?", [B, A]),
        ("[][]Twice.", [A, A]),
        ("What does <image> mean?", []),
        ("[]And <start_of_image>?", [A]),
    ]
    assert "images: 2 different, of up to 9 tokens" in load.data.report


def test_a_csv_beside_a_folder(load, tmp_path):
    (tmp_path / "rows.csv").write_text(
        f'photo,label\npictures/a.png,cat\n"[""pictures/a.png"",""pictures/b.png""]",two\n,none\n"{URL}",inline\n'
    )
    mapping = ["data.prompt=What?", "data.response={label}"]
    assert load("rows.csv", *mapping, "data.images=photo") == [
        ("[]What?", [A]),
        ("[][]What?", [A, B]),
        ("What?", []),
        ("[]What?", [A]),
    ]
    with pytest.raises(minitune.UserError, match=r"no row of data\.train has an image there"):
        load("rows.csv", *mapping, "data.images=foto")


@pytest.mark.parametrize("cell", [A, {"bytes": A, "path": "lost.png"}, [{"bytes": A, "path": None}]], ids=type)
def test_bytes_in_parquet(load, tmp_path, cell):
    rows = [{"prompt": "Why?", "completion": "So.", "image": cell}]
    parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "rows.parquet")
    assert load("rows.parquet", "train.objective=grpo") == [("[]Why?", [A])]
    assert "image" not in load.data.train[0].row.columns


def test_pillow_objects(model_of, tmp_path):
    rows = [
        {"messages": [asking(picture(0), "Why?"), ANSWER]},
        {"prompt": "Why?", "completion": "So.", "image": picture(1)},
    ]
    config = {"model": {"name": model_of("smolvlm")}, "train": {"steps": 1}, "output": tmp_path / "run"}
    minitune.train(config, data=rows)
    assert "images: 2 different" in "".join(path.read_text() for path in (tmp_path / "run").glob("*.txt"))


def test_a_changed_file_is_read_again(load, tmp_path):
    rows = [{"messages": [QUESTION, ANSWER], "image": "pictures/a.png"}]
    load(rows)
    before = load.data.hashes
    (tmp_path / "pictures/a.png").write_bytes(B)
    assert load(rows) == [("[]Why?", [B])] and load.data.hashes != before


def test_a_picture_in_a_turn_that_was_cut_off_is_known_when_the_cache_is_opened_again(load, model_of, tmp_path):
    late = {
        "role": "user",
        "content": [{"type": "text", "text": 200 * "so "}, {"type": "image", "path": "pictures/b.png"}],
    }
    path = write_jsonl(tmp_path / "rows.jsonl", [{"messages": [QUESTION, ANSWER, late, ANSWER]}])
    settings = {"model": {"name": str(model_of("gemma-3"))}, "data": {"train": str(path), "eval": str(path)}}
    config = read_config(settings, ["output=o", "data.max_length=64", "eval.metrics=exact_match"])
    lengths = []
    for _ in range(2):
        encoder = ModelSource(config).encoder()
        (question,) = find_questions(load_for(config, encoder).eval, encoder)
        lengths.append(len(question.tokens))
    assert lengths[0] == lengths[1]


def test_an_image_is_never_learned(load):
    turns = [QUESTION, ANSWER, {"role": "user", "content": "<image>"}, ANSWER]
    load([{"messages": turns, "image": URL}], "data.supervise=all")
    (example,) = load.data.train
    assert not example.supervised[is_image(example.tokens)].any()


def turned():
    exif = PIL.Image.Exif()
    exif[0x0112] = 6  # the camera was on its side
    return as_bytes(picture(0).rotate(90, expand=True), exif=exif)


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (turned(), np.asarray(picture(0))),
        (as_bytes(PIL.Image.new("RGBA", (4, 3), (9, 9, 9, 0))), 255),
        (as_bytes(PIL.Image.new("LA", (4, 3), (0, 0))), 255),
        (as_bytes(PIL.Image.new("P", (4, 3), 0), "GIF", transparency=0), 255),
        (as_bytes(PIL.Image.new("L", (4, 3), 77)), 77),
        (as_bytes(PIL.Image.new("I;16", (4, 3), 77 * 257)), 77),
        (as_bytes(PIL.Image.new("CMYK", (4, 3), (255, 0, 0, 0)), "TIFF"), [0, 255, 255]),
    ],
    ids=["rotated", "transparent", "grey and transparent", "gif", "grey", "16 bits", "cmyk"],
)
def test_photos_as_they_come(data, expected):
    image = read_image(data)
    found = np.asarray(image.open())
    assert found.shape == (image.height, image.width, 3) and (found == expected).all()


def bomb(side):
    header = b"IHDR" + struct.pack(">II", side, side) + A[24:29]
    return A[:12] + header + struct.pack(">I", zlib.crc32(header)) + A[33:]


@pytest.mark.parametrize(
    ("cell", "data", "message"),
    [
        ("pictures/c.png", None, "there is no image .*c.png"),
        ("pictures", None, "there is no image"),
        ("bad.png", A[:200], "is damaged or cut off"),
        ("bad.png", b"<svg/>", "is no image"),
        ("bad.png", bomb(12_000), "more than 134,217,728 pixels"),
        ("bad.png", bomb(100_000), "more than 134,217,728 pixels"),
        ("bad.png", as_bytes(picture(0, 1, 300)), "too narrow"),
        ("https://example.com/a.png", None, "no web address is fetched"),
        (["pictures/a.png", "pictures/b.png"], None, "2 images in a column, and 1 place"),
    ],
    ids=range(9),
)
def test_a_bad_picture_is_a_bad_row(load, tmp_path, cell, data, message):
    if data:
        (tmp_path / cell).write_bytes(data)
    rows = [{"prompt": "<image>Why?", "completion": "So.", "image": one} for one in (URL, cell)]
    with pytest.raises(minitune.UserError, match=f"rows.jsonl:2: .*{message}"):
        load(rows)
    assert load(rows, "data.bad_rows=skip") == [("[]Why?", [A])]


def test_refusals(load, tiny, tmp_path):
    rows = [{"messages": [QUESTION, ANSWER], "image": URL}]
    with pytest.raises(minitune.UserError, match="takes a model that sees"):
        load(rows, model=tiny)
    with pytest.raises(minitune.UserError, match="needs 9 for an image"):
        load(rows, "data.max_image_tokens=8")
    with pytest.raises(minitune.UserError, match="only be in a user's turn"):
        load([{"messages": [QUESTION, {"role": "assistant", "content": [{"type": "image", "url": URL}]}]}])
    (tmp_path / "blind.jinja").write_text(json.loads((tiny / "tokenizer_config.json").read_text())["chat_template"])
    with pytest.raises(minitune.UserError, match="one placeholder for each image"):
        load(rows, f"data.chat_template={tmp_path}/blind.jinja")
