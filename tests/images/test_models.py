"""Each family against transformers: pixels, tokens, loss, gradients and answers."""

import json
import re
import shutil

import numpy as np
import pytest
import torch

import minitune
from minitune.data.packing import Packing, pack
from minitune.image_ids import is_image
from minitune.models.vision import TOWER
from tests.images.conftest import FAMILIES, asking, picture, saying, their_inputs, their_loss, trainer_of, transformers
from tests.support import assert_all_close, distance, newer, slow_but

A, B, TALL, TINY = picture(0), picture(1), picture(2, 30, 90), picture(3, 9, 7)
CHATS = [
    [asking(A, "What is it?"), saying("A cat.")],
    [asking(B, "What is it?"), saying("A cat.")],  # the same ids, in transformers
    [asking(A, "What colour is it?"), saying("Grey, I think.")],
    [asking("Is", TALL, TINY, "or", A, "larger?"), saying("No."), asking(TALL, "And this?"), saying("Yes.")],
    [{"role": "user", "content": "And with no picture?"}, saying("Then nothing.")],
]
ROWS = [{"messages": chat} for chat in CHATS]
QUICK = ["smolvlm", "qwen3-vl", "gemma-3", "gemma-4"]


def test_pictures_of_one_size_are_told_apart_and_one_picture_is_shared(model_of):
    first, other, same = trainer_of(model_of("smolvlm")).encode(ROWS[:3])
    n_image_tokens = is_image(first.tokens).sum()

    def n_computed(*examples):
        (batch,) = pack(examples, Packing(2048, share=True))
        return is_image(batch.image_ids).sum()

    assert (n_computed(first, other), n_computed(first, same)) == (2 * n_image_tokens, n_image_tokens)


def gradient_of(model, name):
    if TOWER.match(name):
        return model.get_parameter(name).grad
    if model.config.model_type == "idefics3":
        return model.get_parameter(re.sub(r"^model\.", "model.text_model.", name)).grad
    return newer.view(model, name, lambda parameter: parameter.grad)


CASES = [(family, how) for family in FAMILIES for how in ("frozen", "trained", "plain", "recomputed")]
SETTINGS = {
    "frozen": [],
    "trained": ["model.train_vision=true"],
    "plain": ["train.kernels=plain"],
    "recomputed": ["model.train_vision=true", "train.recompute=all", "train.micro_tokens=128"],
}


@pytest.mark.parametrize(
    "case", slow_but([(one, "trained") for one in QUICK] + [("qwen3.5", "frozen")], CASES), ids="-".join
)
def test_tokens_loss_and_gradients(model_of, case):
    family, how = case
    folder = model_of(family)
    trainer = trainer_of(folder, "train.method=full", *SETTINGS[how])
    examples = trainer.encode(ROWS)
    inputs = [their_inputs(folder, family, chat) for chat in CHATS]
    tokenizer = trainer.planned.source.tokenizer
    assert [tokenizer.with_placeholders(one.tokens.tolist()) for one in examples] == [
        one["input_ids"][0].tolist() for one in inputs
    ]

    model = newer.load(folder)
    expected = their_loss(model, inputs, examples)
    expected.backward()
    assert trainer.forward_backward(examples)["loss"] == pytest.approx(expected.item(), rel=1e-5)
    # A key's bias moves all of a query's scores alike, so its gradient is only rounding.
    found = {name: p.grad for name, p in trainer.model.named_parameters() if not name.endswith("k_proj.bias")}
    assert any(map(TOWER.match, found)) == ("model.train_vision=true" in SETTINGS[how])
    assert_all_close(found, {name: gradient_of(model, name) for name in found}, 1e-4)


@pytest.mark.parametrize("family", slow_but([*QUICK, "qwen3.5"], FAMILIES))
def test_answers(model_of, family):
    """Together, with shared prefixes, and with a prefill so short that it would end inside each picture."""
    folder = model_of(family)
    prompts = [chat[:-1] for chat in CHATS]
    ours = minitune.load(folder, "model.dtype=fp32", "train.micro_tokens=16")
    answers = ours.generate_many(prompts, max_tokens=6, log_probabilities=True)

    model = newer.load(folder)
    for prompt, (_, log_p) in zip(prompts, answers, strict=True):
        inputs = their_inputs(folder, family, prompt, prompt=True)
        written = model.generate(
            **inputs, max_new_tokens=len(log_p), do_sample=False, output_logits=True, return_dict_in_generate=True
        )
        expected = torch.cat(written.logits).log_softmax(dim=1).amax(dim=1)
        assert distance(torch.tensor(log_p), expected) < 1e-4


SIZES = [(1, 1), (7, 700), (640, 480), (481, 1023), (512, 512), (3000, 2000), (2100, 25)]
REAL_SETTINGS = {
    "smolvlm": {"size": {"longest_edge": 2048}, "max_image_size": {"longest_edge": 512}},
    "qwen3-vl": {"size": {"shortest_edge": 65536, "longest_edge": 2**20}, "patch_size": 16},
    "gemma-3": {"size": {"height": 896, "width": 896}},
    "gemma-4": {"patch_size": 16, "max_soft_tokens": 280},
}


def their_tiles(family, settings, image):
    """Each as [3, height, width]."""
    name = settings["image_processor_type"]
    inputs = getattr(transformers, f"{name}Pil")(**settings)([image], return_tensors="pt")
    values = inputs["pixel_values"]
    if family == "qwen3-vl":
        _, rows, columns = inputs["image_grid_thw"][0].tolist()
        frame = values.view(rows // 2, columns // 2, 2, 2, 3, 2, 16, 16)[:, :, :, :, :, 0]
        return frame.permute(4, 0, 2, 5, 1, 3, 6).reshape(1, 3, rows * 16, columns * 16)
    if family == "gemma-4":
        columns, rows = (1 + inputs["image_position_ids"][0].amax(dim=0)).tolist()
        patches = values[0, : rows * columns].view(rows, columns, 16, 16, 3)
        return patches.permute(4, 0, 2, 1, 3).reshape(1, 3, rows * 16, columns * 16)
    return values.flatten(0, -4)


@pytest.mark.parametrize("size", slow_but([(481, 1023)], SIZES), ids=str)
@pytest.mark.parametrize("family", REAL_SETTINGS)
def test_pixels_at_real_sizes(model_of, family, size, tmp_path):
    folder = model_of(family)
    settings = json.loads((folder / "preprocessor_config.json").read_text()) | REAL_SETTINGS[family]
    table = minitune.load(folder).encoder.images
    processor = type(table.processor)(settings, table.processor.config, None)
    image = picture(0, *size)
    image.save(tmp_path / "a.png")
    found = np.stack(processor.pixels(table.read(tmp_path / "a.png")))
    np.testing.assert_allclose(found, their_tiles(family, settings, image), atol=1e-6)


@pytest.mark.slow
def test_the_real_smolvlm():
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    try:
        processor = transformers.AutoProcessor.from_pretrained(name, size={"longest_edge": 1024})
        model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    except OSError as error:
        pytest.skip(f"SmolVLM cannot be downloaded: {error}")
    image = picture(0, 640, 300)
    chat = [asking(image, "What is this?"), {"role": "assistant", "content": [{"type": "text", "text": "A blur."}]}]

    def inputs_of(messages, prompt):
        text = processor.apply_chat_template(messages, add_generation_prompt=prompt)
        return dict(processor(text=[text], images=[[image]], return_tensors="pt"))

    trainer = trainer_of(name, "data.max_image_tokens=320")
    (example,) = trainer.encode([{"messages": chat}])
    inputs = inputs_of(chat, prompt=False)
    ids = trainer.planned.source.tokenizer.with_placeholders(example.tokens.tolist())
    assert ids == inputs["input_ids"][0, : len(ids)].tolist()
    inputs |= {key: inputs[key][:, : len(ids)] for key in ("input_ids", "attention_mask")}
    with torch.no_grad():
        expected = their_loss(model, [inputs], [example]).item()
    assert trainer.forward_backward([example])["loss"] == pytest.approx(expected, rel=1e-4)

    inputs = inputs_of(chat[:1], prompt=True)
    written = model.generate(**inputs, max_new_tokens=16, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    ours = minitune.load(name, "model.dtype=fp32", "data.max_image_tokens=320")
    assert ours.generate("What is this?", images=[image], max_tokens=16) == processor.decode(
        written, skip_special_tokens=True
    )


def test_qwen3_vls_experts_as_they_were_released(model_of, tmp_path):
    folder = shutil.copytree(model_of("qwen3-vl-moe"), tmp_path / "turned")
    newer.rewrite(folder, lambda tensors: {name: x.mT if ".experts." in name else x for name, x in tensors.items()})
    trainer = trainer_of(folder)
    examples = trainer.encode(ROWS[:1])
    expected = their_loss(newer.load(folder), [their_inputs(folder, "qwen3-vl-moe", CHATS[0])], examples)
    assert trainer.evaluate(examples)["loss"] == pytest.approx(expected.item(), rel=1e-5)
