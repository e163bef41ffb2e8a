"""An episode's turns, from tokens to messages and back, under the model's own chat template."""

import re
from collections.abc import Sequence

from minitune.data.encoder import Encoder
from minitune.data.messages import Chat, Message, with_reasoning
from minitune.data.notes import Notes
from minitune.data.templates.template import CHATML, QUESTION, SETTING, USER_TURN
from minitune.data.templates.tool_calls import FIRST, SECOND, calling
from minitune.data.tokenizer.vocabulary import ESCAPE, any_of
from minitune.errors import UserError
from minitune.scorers.calls import Tools, calls_in, text_before_calls
from minitune.scorers.reply import read_reply

CUT = " [cut off]"
LONGEST_TOKEN = 64  # characters, so that a huge result is not tokenised to its end


class TurnWriter:
    """One for all episodes."""

    def __init__(self, encoder: Encoder, stops: list[int], tools: Tools) -> None:
        if encoder.template is None or encoder.template.stop_token is None:
            raise UserError(
                "an agent needs a chat template that ends each turn with a token. "
                f"Choose a chat model, or set {SETTING} to {CHATML} or a .jinja file."
            )
        self.encoder = encoder
        self.tokenizer = encoder.tokenizer
        self.stops = stops
        self.template = encoder.template.for_tools if tools else encoder.template
        tags = [token for token in self.tokenizer.added if len(token.strip()) > 1 and not token.strip()[0].isalnum()]
        self.start_of_tag = re.compile(f"(?={any_of(tags)}).")
        if tools:
            self._check_calls(tools)

    def prompt(
        self, chat: Chat, source: str, text_so_far: str = "", so_far: Sequence[int] = ()
    ) -> tuple[str, list[int]]:
        """As text, and as tokens. If the text goes on from `text_so_far`, the tokens go on from `so_far`."""
        text = self.encoder.writer(chat, source, Notes()).prompt()
        if not (so_far and text.startswith(text_so_far)):
            return text, self.encoder.prompt(chat, source)
        _, new = self.encoder.pieces.after(self.tokenizer.decode(so_far[-1:]), text.removeprefix(text_so_far))
        return text, [*so_far, *new]

    def read(self, prompt: list[int], tokens: list[int], tools: Tools) -> tuple[Message, str]:
        """A turn as a message, and its text less any reasoning. A turn that was cut off calls nothing."""
        reply = read_reply(prompt, tokens, self.stops, self.encoder, tools)
        calls = [call for call in reply.tool_calls if isinstance(call["function"]["arguments"], dict)]
        if not (calls and tools and tokens[-1] in self.stops):
            return {"role": "assistant", "content": reply.content}, reply.answer
        if SECOND not in self.template.calls.two_calls:  # as Llama's, it takes one call a turn
            calls = calls[:1]
        text = self.template.any_marker.split(text_before_calls(reply.answer))[0].strip()
        return {
            "role": "assistant",
            "content": with_reasoning(reply.reasoning, text),
            "tool_calls": calls,
        }, reply.answer

    def as_served(self, message: Message) -> Message:
        """With as much beside its calls as the template can write."""
        if "tool_calls" not in message:
            return message
        reasoning, text = self.template.reasoning.split(message["content"])
        for content, has_text in ((message["content"], bool(text)), (with_reasoning(reasoning, ""), False)):
            turn = message | {"content": content}
            if not self.template.calls.what_is_lost(self.template.handed_over(turn), has_text):
                return turn
        return message | {"content": ""}

    def as_text(self, result: str) -> str:
        """No tag in it gets its token, so a web page cannot end its own result, nor pose as a call or a thought."""
        return self.start_of_tag.sub(rf"\g<0>{ESCAPE}", result)

    def shortened(self, result: str, most_tokens: int) -> str:
        start = result[: most_tokens * LONGEST_TOKEN].encode(errors="replace").decode()  # half a character has no token
        tokens = self.tokenizer.encode(self.as_text(start))
        if len(tokens) <= most_tokens and len(start) == len(result):
            return start
        return self.tokenizer.decode(tokens[:most_tokens]) + CUT

    def _check_calls(self, tools: Tools) -> None:
        """The template must write a call and its result, in a form that can be read back."""
        result = {"role": "tool", "name": FIRST, "content": "sample result"}
        self.prompt(Chat([USER_TURN, calling(FIRST), result], tools), "grpo.tools")
        written = self.template.calls.one_call.partition(QUESTION)[2]
        if FIRST not in [call.name for call in calls_in(written)]:
            raise self.template.error("grpo.tools", "writes calls in a form that cannot be read. Choose another model")
