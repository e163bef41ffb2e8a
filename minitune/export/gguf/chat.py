"""The chat template, as llama.cpp must be given it to write the prompts of training.

llama.cpp runs the same Jinja, with other variables: it knows nothing of `data.template_vars`, and it gives a few that
training did not. So a variable that would differ is set, or unset, in a line before the template.

The file must be right by itself, since Ollama may run this template in place of the Modelfile's. So the system prompt
is in it too, for a chat that has none.
"""

from datetime import datetime

from minitune.data.messages import Chat, Message
from minitune.data.prompts import Prompts
from minitune.data.templates.jinja import as_literal
from minitune.data.templates.template import SETTING, ChatTemplate
from minitune.errors import logger
from minitune.export.gguf.architectures.base import Settings

QUESTION: list[Message] = [{"role": "user", "content": "x"}]
UNSET = "no_such_variable"  # in Jinja, a variable that is set to an undefined one is undefined too
# For a model that was trained on plain text. A file with no template is served in ChatML.
AS_TYPED = '{% for message in messages %}{{ message["content"] }}{% endfor %}'
GIVEN_BY_LLAMA_CPP = {"enable_thinking": True, "date_string": "today", "datetime": "now"}


class ServedChat:
    """A run's template and system prompt, for the programs that serve it."""

    def __init__(self, prompts: Prompts, template: ChatTemplate) -> None:
        # A server's template sees today's date.
        self.template = ChatTemplate(
            template.source, template.name, template.tokenizer, datetime.now(), prompts.variables, template.tool_use
        )
        self.config = prompts.config
        self.typed = prompts.typed
        self.has_one_system_prompt = not self.typed.names["system"]
        self.system = self.typed.system({}) if self.has_one_system_prompt else None

    def prompt(self, messages: list[Message]) -> str:
        return self.template.render(Chat(messages), SETTING, prompt=True)

    def settings(self) -> Settings:
        settings: Settings = {"tokenizer.chat_template": self._as_trained(self.template)}
        if self.template.tool_use:
            settings["tokenizer.chat_templates"] = ["tool_use"]
            settings["tokenizer.chat_template.tool_use"] = self._as_trained(self.template.for_tools)
        return settings

    def _as_trained(self, template: ChatTemplate) -> str:
        system = ""
        turn = {"role": "system", "content": self.system}
        if self.system and template.try_sample([turn, *QUESTION], True):
            has_none = 'messages and messages[0]["role"] not in ["system", "developer"]'
            system = f"{{% if {has_none} %}}{{% set messages = [{as_literal(turn)}] + messages %}}{{% endif %}}\n"
        return _set_variables(template) + system + template.source

    def say_what_to_send(self) -> None:
        """What shaped training's prompts, and has no place in the file."""
        config = self.config
        if not self.has_one_system_prompt:
            logger.info(f"Training's system prompts had the form {config.system!r}. Send one with each chat.")
        columns = list(self.typed.names["prompt"].values())
        if columns and config.prompt != f"{{{columns[0]}}}":
            logger.info(f"Training's prompts had the form {config.prompt!r}. Write yours so too.")


def _set_variables(template: ChatTemplate) -> str:
    # llama.cpp gives BOS and EOS whether or not the tokenizer has them, and no other token.
    named = template.tokenizer.named
    always = ("bos_token", "eos_token")
    expressions = {name: UNSET for name in always if name not in named}
    expressions |= {name: as_literal(token) for name, token in named.items() if name not in always}

    as_trained = template.try_sample(QUESTION, True)
    for name, value in GIVEN_BY_LLAMA_CPP.items():
        if template.try_sample(QUESTION, True, **{name: value}) != as_trained:
            expressions[name] = UNSET
    expressions |= {name: as_literal(value) for name, value in template.variables.items()}

    read = {name: expression for name, expression in expressions.items() if name in template.program.names}
    if "enable_thinking" in read:
        logger.info("The file's template has enable_thinking fixed as it was in training.")
    return "".join(f"{{% set {name} = {expression} %}}\n" for name, expression in read.items())
