"""A chat -> the text to train on, and the answers in it.

The rule is to train on what a server will send. So a chat is rendered twice: whole, and as the prompt for its last
answer. The text is that prompt, and then the last answer. Under most templates, the whole chat begins with it anyway.

Marks (`marks.py`) show where each message is, and the text must be the same without them. `spans.py` finds the answers.
"""

import re
from dataclasses import dataclass, field, replace

from minitune.data.chats.messages import END_THINK, THINK, Chat, Message
from minitune.data.chats.templates import reasoning
from minitune.data.chats.templates.chat_text import (
    ChatText,
    MarksChangeText,
    mark_served_and_whole,
    mark_whole,
    text_of,
)
from minitune.data.chats.templates.marks import MarkedChat
from minitune.data.chats.templates.omissions import check_calls, check_tools, is_changed
from minitune.data.chats.templates.spans import Prompt, Span, SpanFinder
from minitune.data.chats.templates.template import ChatTemplate
from minitune.data.chats.templates.tool_turns import ToolTurns
from minitune.data.notes import Notes

DROPS_REASONING = "drops the reasoning of an earlier turn"
KEEPS_UNASKED_REASONING = (
    "prompts for no reasoning, and keeps that of an earlier turn, which is learned. "
    "To generate with reasoning, switch thinking on in data.template_vars, and in the server too"
)
NO_EARLIER_STOP = "writes no {} after an earlier answer, so only its text is learned"
CLOSING_TAG = re.compile(r"(</[^<>]+>|<\w+\|>|\[/\w+\])\s*\Z")


def follows_other_prompt(switch: str) -> str:
    return (
        f"prompts for no reasoning, so an answer that has some follows its prompt for {switch}=true. "
        "Set that in data.template_vars to generate with it, and in the server too"
    )


@dataclass
class Answers:
    """The text to train on, and what has been found in it."""

    text: str = ""
    spans: dict[int, Span] = field(default_factory=dict)  # by the message's index
    remarks: set[str] = field(default_factory=set)  # what the template does that the user should know

    def join(self, prompt: str, answer: str, rest: str, last: int) -> None:
        self.text = prompt + answer + rest
        self.spans[last] = (len(prompt), len(prompt) + len(answer))


class AnswerFinder:
    """Renders chats with one template, and finds the characters that the assistant writes."""

    def __init__(self, template: ChatTemplate, legacy: bool = False) -> None:
        self.template = template
        self.legacy = legacy
        self.spans = SpanFinder(template, legacy)
        self.tool_turns = ToolTurns(template)
        self.current = AnswerFinder(template) if legacy else self  # for the rows that a legacy run misread

    def find(self, chat: Chat, source: str, notes: Notes) -> tuple[str, list[Span]]:
        """The text, and the characters of each of `chat.answers`."""
        found = self.locate(chat, source, notes)
        self.say(found.remarks, source, notes)
        return found.text, [found.spans[i] for i in chat.answers]

    def locate(self, chat: Chat, source: str, notes: Notes) -> Answers:
        """The same, with the remarks not yet said."""
        if chat.tools and "tools" not in self.template.program.names:
            raise self.template.error(source, "drops the list of tools. Choose a model whose template has tools")
        chat, has_objects = self.tool_turns.with_results(chat)
        if not self.legacy:
            chat = self.tool_turns.with_linked_replies(chat, source)
        found = (self.current if has_objects else self)._find_in_any_form(chat, source)
        reasons_twice = self.legacy and any(reasoning.reasons_twice(found.text, s) for s, _ in found.spans.values())
        if reasons_twice:
            found = self.current._find_in_any_form(chat, source)
        if has_objects or reasons_twice:
            notes.misread(source)

        if self.template.stop_token is None:
            found.remarks.add("ends an answer with no token that a server stops at")
        return found

    def say(self, remarks: set[str], source: str, notes: Notes) -> None:
        for remark in sorted(remarks):
            notes.add(source, f"the template in {self.template.name} {remark}.")

    def has_reasoning(self, message: Message) -> bool:
        return reasoning.has_reasoning(text_of(message))

    def has_kept_reasoning(self, chat: Chat, found: Answers, i: int) -> bool:
        start, end = found.spans[i]
        return reasoning.has_reasoning(found.text[start:end])

    def prompt(self, chat: Chat, source: str) -> str:
        """What a server sends for the answer that comes next."""
        chat, _ = self.tool_turns.with_results(chat)
        if not self.legacy:
            chat = self.tool_turns.with_linked_replies(chat, source)
        text, _ = self.tool_turns.first_taken(
            chat, source, lambda form: self.template.render(form, source, prompt=True), new_ids=True
        )
        return text

    def _find_in_any_form(self, chat: Chat, source: str) -> Answers:
        find = self._find_in_whole if self.legacy else self._find
        found, remarks = self.tool_turns.first_taken(chat, source, lambda form: find(form, source), not self.legacy)
        found.remarks |= remarks
        return found

    def _find(self, chat: Chat, source: str) -> Answers:
        last = chat.answers[-1]
        if last == 0:  # there is nothing to prompt with
            return self._find_in_whole(chat, source)
        text = self.template.render(chat, source)
        check_tools(self.template, chat, source, text)
        try:
            served, whole = mark_served_and_whole(self.template, MarkedChat(chat), source, text, last)
        except MarksChangeText:
            marked = MarkedChat(chat, discreet=True, keywords=self.template.keywords)
            served, whole = mark_served_and_whole(self.template, marked, source, text, last)

        found = Answers()
        self._find_among(served, range(last), last, found)
        again = self._with_reasoning_settled(chat, served, last, found)
        if again is not None:
            chat, remark = again
            found = self._find(chat, source)
            found.remarks.add(remark)
            return found

        # The prompt's ending is found in the whole text by the last mark before it.
        anchor = max(served.ends, key=served.ends.__getitem__, default=None)
        prompt = (0, served.text)
        if anchor is not None:
            prompt = (whole.ends.get(anchor, 0), served.text[served.ends[anchor] :])
        self._find_among(whole, range(last, len(chat.messages)), last, found, prompt)
        self._put_after_prompt(found, served.text, whole, last, prompt)
        return found

    def _find_among(
        self, written: ChatText, indices: range, last: int, found: Answers, prompt: Prompt | None = None
    ) -> None:
        """Checks these messages, and adds their answers to `found`. `prompt` is that of the first, if it is known."""
        messages = written.marked.plain.messages
        previous_end = 0
        for i in indices:
            message = messages[i]
            content = text_of(message)
            has_calls = bool(message.get("tool_calls"))
            if content and not has_calls and i not in written.ends and not written.marked.is_switch(message):
                found.remarks.add(self._excuse_for_dropping(written, i))
                continue
            if is_changed(written, i):
                found.remarks.add("changes the text of a message")
            if message["role"] != "assistant" or not (content or has_calls):
                continue

            own_prompt = prompt if prompt and i == indices.start else self.spans.generation_prompt(written, i)
            start, end = self.spans.span(written, i, own_prompt, previous_end)
            if i != last and not self.legacy and written.text.startswith(END_THINK, start):
                start += len(END_THINK)  # DeepSeek-V3.1's template writes it in place of its prompt's <think>
            found.spans[i] = (start, end)
            previous_end = end
            if has_calls:
                check_calls(self.template, written, i, written.text[start:end])
            if i == last or not reasoning.has_reasoning(content):
                continue
            if not reasoning.has_reasoning(written.text[start:end]):
                found.remarks.add(DROPS_REASONING)
            elif reasoning.closes_reasoning(own_prompt[1]) and message.get("weight", 1):
                found.remarks.add(KEEPS_UNASKED_REASONING)

    def _excuse_for_dropping(self, written: ChatText, i: int) -> str:
        """Mistral's templates write the system turn only into a last user turn. Any other loss is an error."""
        marked = written.marked
        roles = [message["role"] for message in marked.plain.messages]
        if roles[i] == "system" and "user" in roles[i:] and not self.legacy:
            question = self.template.render(marked.chat, written.source, roles.index("user", i) + 1, prompt=True)
            if i in marked.unmark(question)[1]:
                return "leaves the system turn out of the prompt for the last answer, as it will when served"
        raise self.template.error(
            written.source, f"drops message {i + 1} ({roles[i]}). Move its text into another turn"
        )

    def _with_reasoning_settled(
        self, chat: Chat, served: ChatText, last: int, found: Answers
    ) -> tuple[Chat, str] | None:
        """The chat to render instead, and why, if an answer would reason after a prompt that has closed reasoning."""
        if reasoning.closes_reasoning(served.text) and reasoning.has_reasoning(text_of(chat.messages[last])):
            for name in reasoning.SWITCHES:
                if name not in self.template.program.names or chat.variables.get(name) is True:
                    continue
                switched = replace(chat, variables=chat.variables | {name: True})
                prompt = self.template.render(switched, served.source, last, prompt=True)
                if not reasoning.closes_reasoning(prompt):  # a system turn's /no_think wins over the switch
                    return switched, follows_other_prompt(name)

        messages = list(chat.messages)
        for i, (start, _) in found.spans.items():
            if reasoning.reasons_twice(served.text, start):
                answer = reasoning.after_reasoning(text_of(messages[i])).lstrip()
                if answer or "tool_calls" in messages[i]:
                    messages[i] = messages[i] | {"content": answer}
        if messages != chat.messages:
            return replace(chat, messages=messages), DROPS_REASONING
        return None

    def _put_after_prompt(self, found: Answers, served: str, whole: ChatText, last: int, prompt: Prompt) -> None:
        """Makes `found.text` of the served prompt, the last answer, and whatever the chat has after it."""
        content = text_of(whole.marked.plain.messages[last])
        start, end = found.spans[last]
        parting, unmatched = self.spans.follow(whole, prompt)
        if not unmatched:
            served += whole.text[parting:start]  # a header, where the template has no generation prompt
        elif reasoning.opens_reasoning(served) or CLOSING_TAG.search(unmatched) or not unmatched.strip():
            if last in whole.ends and whole.text.endswith(content, 0, whole.ends[last]):
                start = whole.ends[last] - len(content)
        else:  # there is no knowing how a model would go on from it
            served = served[: len(served) - len(unmatched) - (parting - start)]
            found.spans = {i: (first, min(stop, len(served))) for i, (first, stop) in found.spans.items()}
            found.remarks.add(
                f"ends its generation prompt with {unmatched[-40:]!r}, and writes no answer after that. "
                "The last answer is trained as the template writes it, without that text"
            )

        answer = whole.text[start:end]
        if reasoning.has_reasoning(content) or reasoning.reasons_twice(answer, 0):
            answer = reasoning.without_empty_reasoning(answer)
        if reasoning.has_reasoning(content):
            if reasoning.closes_reasoning(served):
                served = reasoning.reopened(served)
                found.remarks.add(f"prompts for no reasoning, so an answer that has some follows {THINK} instead")
        elif reasoning.opens_reasoning(served):
            found.remarks.add(f"prompts with {THINK}, so an answer with no reasoning is trained to close it at once")

        if END_THINK in content and END_THINK not in answer:  # many templates delete reasoning
            if last in whole.ends:
                answer = content + whole.text[whole.ends[last] : end]
            elif reasoning.opens_reasoning(served):  # before tool calls
                answer = f"{content.rpartition(END_THINK)[0]}{END_THINK}\n\n{answer.lstrip()}"
            else:
                found.remarks.add(DROPS_REASONING)
        found.join(served, reasoning.continuing(served, answer), whole.text[end:], last)

    def _find_in_whole(self, chat: Chat, source: str) -> Answers:
        """The chat as the template writes it whole, with the last answer's reasoning put back."""
        text = self.template.render(chat, source)
        check_tools(self.template, chat, source, text)
        whole = mark_whole(self.template, MarkedChat(chat, mark_empty=False), source, text)
        found = Answers(text)
        last = chat.answers[-1]
        self._find_among(whole, range(last + 1), last, found)

        content = text_of(chat.messages[last])
        start, end = found.spans[last]
        lost_reasoning = END_THINK in content and END_THINK not in text[start:end]
        if lost_reasoning and last in whole.ends:
            position, prompt = self.spans.generation_prompt(whole, last)
            if reasoning.opens_reasoning(prompt):
                content = content.removeprefix(THINK).lstrip()
            found.join(text[:position] + prompt, content + text[whole.ends[last] : end], text[end:], last)
            return found
        if lost_reasoning:
            found.remarks.add(DROPS_REASONING)
        self._find_among(whole, range(last + 1, len(chat.messages)), last, found)
        return found
