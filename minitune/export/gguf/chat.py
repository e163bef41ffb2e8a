"""The chat template, as llama.cpp must be given it to write the prompts of training.

llama.cpp runs the same Jinja, with other variables: it knows nothing of `data.template_vars`, and it gives a few that
training did not. So a variable that would differ is set, or unset, in a line before the template.
"""

import json
from datetime import datetime
from typing import Any

from minitune.data.messages import Chat, Message
from minitune.data.prompts import Prompts
from minitune.data.templates.template import SETTING, ChatTemplate
from minitune.errors import logger
from minitune.export.gguf.architectures.base import Settings

QUESTION: list[Message] = [{"role": "user", "content": "x"}]
UNSET = "no_such_variable"  # in Jinja, a variable that is set to an undefined one is undefined too
GIVEN_BY_LLAMA_CPP = {"enable_thinking": True, "date_string": "today", "datetime": "now"}


class ServedChat:
    """A run's template and system prompt, for the programs that serve it."""

    def __init__(self, prompts: Prompts, template: ChatTemplate) -> None:
        # A server's template sees today's date.
        self.template = ChatTemplate(
            template.source, template.name, template.tokenizer, datetime.now(), template.variables, template.tool_use
        )
        self.config = prompts.config
        self.typed = prompts.typed
        self.has_one_system_prompt = not self.typed.names["system"]
        self.system = self.typed.system({}) if self.has_one_system_prompt else None

    def prompt(self, messages: list[Message]) -> str:
        return self.template.render(Chat(messages), SETTING, prompt=True)

    def settings(self) -> Settings:
        settings: Settings = {"tokenizer.chat_template": _with_variables(self.template)}
        if self.template.tool_use:
            settings["tokenizer.chat_templates"] = ["tool_use"]
            settings["tokenizer.chat_template.tool_use"] = _with_variables(self.template.for_tools)
        return settings

    def say_what_to_send(self) -> None:
        """What shaped training's prompts, and has no place in the file."""
        config = self.config
        if self.system:
            logger.info(f"The Modelfile has the system prompt. Give it to llama.cpp yourself: {self.system!r}")
        elif not self.has_one_system_prompt:
            logger.info(f"Training's system prompts had the form {config.system!r}. Send one with each chat.")
        columns = list(self.typed.names["prompt"].values())
        if columns and config.prompt != f"{{{columns[0]}}}":
            logger.info(f"Training's prompts had the form {config.prompt!r}. Write yours so too.")


def _with_variables(template: ChatTemplate) -> str:
    # llama.cpp gives BOS and EOS whether or not the tokenizer has them, and no other token.
    named = template.tokenizer.named
    always = ("bos_token", "eos_token")
    expressions = {name: UNSET for name in always if name not in named}
    expressions |= {name: _literal(token) for name, token in named.items() if name not in always}

    as_trained = template.try_sample(QUESTION, True)
    for name, value in GIVEN_BY_LLAMA_CPP.items():
        if template.try_sample(QUESTION, True, **{name: value}) != as_trained:
            expressions[name] = UNSET
    expressions |= {name: _literal(value) for name, value in template.variables.items()}

    read = {name: expression for name, expression in expressions.items() if name in template.program.names}
    if "enable_thinking" in read:
        logger.warning(
            "The file's template has enable_thinking fixed as it was in training, so llama.cpp cannot switch it."
        )
    return "".join(f"{{% set {name} = {expression} %}}\n" for name, expression in read.items()) + template.source


def _literal(value: Any) -> str:
    """Jinja's are JSON's, but for `none`. A brace in a string is text there, so users' text cannot end the tag."""
    if value is None:
        return "none"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_literal(key)}: {_literal(inner)}" for key, inner in value.items()) + " }"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_literal, value)) + "]"
    return json.dumps(value, ensure_ascii=False)
