"""The text and its answers, under a template that has a channel for reasoning (`channel.py`).

The rule is still to train on what a server will send, and the cases are those of `reasoning.py`:

    the prompt ends in      the answer has reasoning                   the answer has none
    the header              as written                                 as written
    an open thought         it goes on from there                      it closes the thought first
    an empty thought        the prompt for thinking is used instead    as written
"""

from dataclasses import replace

from minitune.data.chats.messages import Chat, Message, without_spaces
from minitune.data.chats.templates.answers import (
    DROPS_REASONING,
    NO_EARLIER_STOP,
    AnswerFinder,
    Answers,
    follows_other_prompt,
)
from minitune.data.chats.templates.channel import REASONING, Channel
from minitune.data.chats.templates.chat_text import ChatText, text_of
from minitune.data.chats.templates.reasoning import SWITCHES
from minitune.data.chats.templates.samples import USER_TURN
from minitune.data.chats.templates.spans import Prompt, SpanFinder
from minitune.data.chats.templates.template import ChatTemplate
from minitune.errors import UserError

NO_THOUGHT = "\ufdd0none\ufdd0"  # stands in for reasoning, so that the template shows how it closes a thought


class ChannelAnswerFinder(AnswerFinder):
    """An `AnswerFinder` for chats whose reasoning `Channel.taken_apart` has set aside."""

    def __init__(self, template: ChatTemplate, channel: Channel) -> None:
        super().__init__(template)
        self.channel = channel
        self.false_stops = {channel.end_tag} - channel.own_tags - {""}
        self.spans = SpanFinder(template, legacy=False, closers=self.false_stops)

    def prompt(self, chat: Chat, source: str) -> str:
        return super().prompt(self._with_one_text_for_calls(chat), source)

    def _find_in_any_form(self, chat: Chat, source: str) -> Answers:
        _require_answers(chat, source)
        joined = self._with_one_text_for_calls(chat)
        found = super()._find_in_any_form(joined, source)
        found = self._with_thinking_on(joined, source, found)

        if joined.messages != chat.messages:
            found.remarks.add("writes the text beside a tool call as reasoning")
        if any(REASONING in joined.messages[i] and not self.has_kept_reasoning(joined, found, i) for i in found.spans):
            found.remarks.add(DROPS_REASONING)
        self._leave_out_false_stops(joined, found)
        return found

    def _with_one_text_for_calls(self, chat: Chat) -> Chat:
        """gpt-oss has one place for a call's reasoning and for the text beside it, and refuses a turn with both."""
        if not self.channel.takes_text_beside_calls:
            return chat
        messages = []
        for message in chat.messages:
            if "tool_calls" in message and text_of(message):
                texts = [message.get(REASONING), message["content"]]
                message = message | {"content": "", REASONING: "\n\n".join(filter(None, texts))}
            messages.append(message)
        return replace(chat, messages=messages)

    def has_reasoning(self, message: Message) -> bool:
        return REASONING in message

    def has_kept_reasoning(self, chat: Chat, found: Answers, i: int) -> bool:
        """Whether answer i has its reasoning. The opening tag tells a short one from the same words in the answer."""
        if REASONING not in chat.messages[i]:
            return False
        start, end = found.spans[i]
        opening = self.channel.opening
        written = found.text[max(0, start - len(opening)) : end]  # the tag may be the prompt's
        return without_spaces(opening + chat.messages[i][REASONING]) in without_spaces(written)

    def _with_thinking_on(self, chat: Chat, source: str, found: Answers) -> Answers:
        """What is found with the template's switch set, if reasoning is learned that its prompt would rule out."""
        last = chat.answers[-1]
        is_lost = REASONING in chat.messages[last] and not self.has_kept_reasoning(chat, found, last)
        if not is_lost and not any(self.has_kept_reasoning(chat, found, i) for i in chat.answers):
            return found

        variables = self.template.variables | chat.variables
        for name in SWITCHES:
            if name not in self.template.program.names or variables.get(name) is True:
                continue
            switched = chat.variables | {name: True}
            prompt = self.template.try_sample([USER_TURN], True, **chat.variables)
            if is_lost or self.channel.is_closed_by(prompt):
                found = super()._find_in_any_form(replace(chat, variables=switched), source)
                found.remarks.add(follows_other_prompt(name))
            elif prompt != self.template.try_sample([USER_TURN], True, **switched):
                found.remarks.add(
                    f"does not ask for reasoning unless {name}=true, and these answers have some. "
                    "To train the model's thinking mode, set that in data.template_vars, and in the server too"
                )
            break
        return found

    def _leave_out_false_stops(self, chat: Chat, found: Answers) -> None:
        """gpt-oss's template ends an earlier answer as it ends a thought. A model that learned that would not stop."""
        stop_token = self.template.stop_token
        for i in chat.answers:
            start, end = found.spans[i]
            if stop_token is None or "tool_calls" in chat.messages[i] or found.text.endswith(stop_token, start, end):
                continue
            for tag in self.false_stops:
                if found.text.endswith(tag, start, end):
                    found.spans[i] = (start, end - len(tag))
            found.remarks.add(NO_EARLIER_STOP.format(stop_token))

    def _with_reasoning_settled(
        self, chat: Chat, served: ChatText, last: int, found: Answers
    ) -> tuple[Chat, str] | None:
        if REASONING in chat.messages[last] or not self.channel.is_opened_by(served.text):
            return None
        messages = list(chat.messages)
        messages[last] = messages[last] | {REASONING: NO_THOUGHT}
        remark = "opens a thought in its prompt, so an answer with no reasoning is trained to close it at once"
        return replace(chat, messages=messages), remark

    def _put_after_prompt(self, found: Answers, served: str, whole: ChatText, last: int, prompt: Prompt) -> None:
        chat = whole.marked.plain
        if last < len(chat.messages) - 1:
            # Later turns cost an answer its reasoning or its stop token, so it is written as if the chat ended there.
            rest = whole.text[found.spans[last][1] :]
            ended = self._find(replace(chat, messages=chat.messages[: last + 1]), whole.source)
            found.text = ended.text[: ended.spans[last][1]] + rest
            found.spans = ended.spans
            found.remarks |= ended.remarks
            return

        reasoning = chat.messages[last].get(REASONING)
        if reasoning and self.channel.is_closed_by(served):
            served = self._reopened(served)
            prompt = (prompt[0], self._reopened(prompt[1]))
            found.remarks.add("prompts for no reasoning, so an answer that has some follows an open thought instead")
        super()._put_after_prompt(found, served, whole, last, prompt)

        if reasoning == NO_THOUGHT:
            start, end = found.spans[last]
            answer = found.text[start:end].removeprefix(NO_THOUGHT).lstrip()
            found.join(found.text[:start], answer, found.text[end:], last)

    def _reopened(self, prompt: str) -> str:
        return prompt.rstrip().removesuffix(self.channel.closing.strip())


def _require_answers(chat: Chat, source: str) -> None:
    for i in chat.answers:
        if not text_of(chat.messages[i]) and "tool_calls" not in chat.messages[i]:
            raise UserError(
                f"{source}: message {i + 1} has no answer after its reasoning. Add one, or remove the turn."
            )
