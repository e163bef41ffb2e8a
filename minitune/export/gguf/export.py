"""The steps of a GGUF export. All that can be refused is refused first, and the file gets its name last."""

import os
import re
import shlex
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

from minitune.batch import Example
from minitune.data.prompts import Prompts
from minitune.errors import UserError, logger
from minitune.export.destination import FileDestination
from minitune.export.folder import merger_for
from minitune.export.gguf import llama_cpp
from minitune.export.gguf.adapter import GgufAdapter
from minitune.export.gguf.architectures import find_architecture
from minitune.export.gguf.architectures.base import Architecture, Settings
from minitune.export.gguf.chat import AS_TYPED, ServedChat
from minitune.export.gguf.check import Check
from minitune.export.gguf.image_check import check_mmproj
from minitune.export.gguf.mmproj import has_mmproj, mmproj_settings, mmproj_tensors, size_options
from minitune.export.gguf.modelfile import modelfile, place_for
from minitune.export.gguf.options import OWN_TYPES, Options
from minitune.export.gguf.tensors import model_tensors
from minitune.export.gguf.vocabulary import GgufVocabulary
from minitune.export.gguf.writer import size_of, write_gguf
from minitune.io.atomic import write_text
from minitune.store.origin import Origin

MOST_QUANTISED_SHARE = 0.55  # of the 16-bit file, which is on the disk while llama-quantize writes


def export_gguf(
    origin: Origin,
    prompts: Prompts,
    stops: list[int],
    examples: Callable[[], Iterable[Example]],
    to: Path,
    options: Options,
) -> None:
    source = origin.source
    if source.spec.reward_head:
        raise UserError("--to: a reward model cannot be written as a GGUF. Name a folder.")
    if not to.name.isprintable() or '"' in to.name:
        raise UserError(f"--to: a Modelfile cannot name {to.name}. Choose a name with no quote or control character.")
    stops = [token_id for token_id in stops if token_id < source.vocab]  # the model can write no other
    destination = FileDestination(Path(os.path.realpath(to)), options.overwrite)
    architecture = find_architecture(source.spec, source.files.name)
    if options.adapter:
        _export_adapter(origin, architecture, destination, options)
        return

    mmproj = None
    if has_mmproj(source):
        mmproj = FileDestination(destination.path.with_name(f"mmproj-{to.name}"), options.overwrite)

    # The settings.
    template = prompts.encoder.template
    chat = ServedChat(prompts, template) if template and prompts.is_chat else None
    vocabulary = GgufVocabulary(source.tokenizer, source.vocab, chat.template.sample if chat else None)
    settings: Settings = {"general.type": "model", "general.name": _name(origin, vocabulary.is_phi3)}
    settings |= {f"{architecture.name}.{key}": value for key, value in architecture.settings().items()}
    settings |= vocabulary.settings(architecture.name, stops)
    settings |= chat.settings() if chat else {"tokenizer.chat_template": AS_TYPED}

    # The tensors. They are merged in fp32, and rounded once, to the file's type.
    merger = merger_for(origin, torch.float32, options.base)
    tensors = model_tensors(architecture, merger)
    sixteen_bits = "bf16" if source.spec.overflows_fp16 else "f16"
    own_type = options.file_type if options.file_type in OWN_TYPES else sixteen_bits
    is_quantised_after = own_type != options.file_type
    tower = mmproj_tensors(merger) if mmproj else []
    tower_type = "f32" if own_type == "f32" else sixteen_bits
    n_bytes = size_of(tensors, own_type) * (1 + MOST_QUANTISED_SHARE * is_quantised_after) + size_of(tower, tower_type)
    destination.check_room(int(n_bytes))

    check = None
    if options.check and llama_cpp.is_installed(llama_cpp.SERVER):
        check = Check(merger, chat, stops, examples(), architecture.longest_check, replaces=to.exists())
    elif options.check:
        logger.warning(
            f"{llama_cpp.SERVER} was not found, so the file will not be checked. {llama_cpp.HOW_TO_INSTALL}."
        )
    stop_tokens = [vocabulary.tokens[token_id] for token_id in stops]
    added_bos = source.tokenizer.named["bos_token"] if vocabulary.adds_bos else ""
    for_ollama = modelfile(to, chat, stop_tokens, added_bos)

    with destination.writing() as file:
        first = file.with_name(f"{own_type}.gguf") if is_quantised_after else file
        write_gguf(first, architecture.name, settings, tensors, own_type)
        merger.check_base()
        merger.report_drift()
        if check:
            check.run(first, own_type, with_tokenizer=True)
        if is_quantised_after:
            logger.info(f"Quantising to {options.file_type} with {llama_cpp.QUANTIZE}.")
            llama_cpp.quantize(first, file, options.file_type)
        if check and is_quantised_after:
            check.run(file, options.file_type, with_tokenizer=False)
        if mmproj:
            with mmproj.writing() as second:
                write_gguf(second, "clip", mmproj_settings(merger, tower), tower, tower_type)
                if check and chat:
                    check_mmproj(file, second, merger, prompts)

    if mmproj:
        command = ["llama-server", "--model", str(to), "--mmproj", str(mmproj.path), *size_options(source)]
        logger.info(f"For pictures: {shlex.join(command)}")
    elif source.spec.multimodal:
        logger.warning(
            "The file has the text model alone. llama.cpp takes the base model's towers from a separate file."
        )
    if chat:
        chat.say_what_to_send()
    if chat and architecture.name == "gemma4":
        logger.warning("Ollama writes Gemma 4's chats by code of its own, whatever the Modelfile's template says.")
    _write_modelfile(to, for_ollama)


def _export_adapter(
    origin: Origin, architecture: Architecture[Any], destination: FileDestination, options: Options
) -> None:
    source = origin.source
    merger = merger_for(origin, torch.float32, options.base)
    adapter = GgufAdapter(architecture, merger)
    merger.check_base()
    destination.check_room(size_of(adapter.tensors, options.file_type))
    with destination.writing() as file:
        write_gguf(file, architecture.name, adapter.settings, adapter.tensors, options.file_type)

    quantised = ["model.quantize=nf4"] if source.nf4 and options.base == "trained" else []
    make_base = shlex.join(["minitune", "export", source.files.name, *quantised, "--to", "base.gguf"])
    logger.warning(
        f"An adapter is not checked, and has no template or Modelfile. Make its base with `{make_base}`, and give "
        f"llama.cpp `--model base.gguf --lora {shlex.quote(destination.path.name)}`."
    )


def _name(origin: Origin, is_phi3: bool) -> str:
    """The base's, with no path of this machine. llama.cpp changes the tokenizer of any model that is called Phi-3."""
    name = Path((origin.base or origin.source.config).model.name).name
    name = "".join(filter(str.isprintable, name)) or "model"
    without_phi3 = re.sub("(?i)(phi)-?3", r"\1 3", name)
    return f"Phi-3: {name}" if is_phi3 else without_phi3


def _write_modelfile(gguf: Path, text: str) -> None:
    path = place_for(gguf)
    if path is None:
        logger.warning(
            f"The Modelfiles beside {gguf.name} are edited or another model's, so they are kept, and none is new."
        )
        return
    write_text(path, text)
    logger.info(f"For Ollama: {shlex.join(['ollama', 'create', 'my-model', '-f', str(path)])}")
