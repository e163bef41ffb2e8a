"""A chat -> the text to train on. There is one rule: every assistant turn is a prompt and a completion.

    the prompt       the template's rendering of the turns before it, with the generation prompt: what a server sends
    the completion   what the turn adds, through its stop token: what the model must write

Mostly each prompt begins with the pair before it, so the chat is one sequence. But many templates rewrite a turn once
others follow it. Most often they delete its reasoning, and each pair is then a branch of its own:

    Q1 [R1 A1]                  what is in brackets is learned
    Q1  A1  Q2 [R2 A2]

A prompt may open or close the reasoning itself, and the completion must go on from there:

    the prompt ends in      the answer has reasoning                   the answer has none
    the header              as written                                 as written
    <think>                 it goes on from that tag                   it closes that tag first
    </think>                the prompt for thinking is used instead    as written
"""

import re
from collections.abc import Callable
from dataclasses import replace
from itertools import dropwhile
from typing import Any, NamedTuple

from minitune.data.messages import END_THINK, THINK, Chat, Message, with_reasoning, without_spaces
from minitune.data.notes import Notes
from minitune.data.templates.reasoning import ANSWER
from minitune.data.templates.template import ASSISTANT_TURN, SAMPLE_TOOLS, USER_TURN, ChatTemplate
from minitune.errors import UserError

Span = tuple[int, int]  # the first character, and the one after the last
MARK = "\ufdd1"  # it is in no real text
THINKS_TWICE = re.compile(rf"{END_THINK}\s*{THINK}")
DROPS_REASONING = "drops the reasoning of an earlier turn"


class Branch(NamedTuple):
    """A text, and the answers that are learned in it."""

    text: str
    answers: list[Span]


class Pair(NamedTuple):
    """One assistant turn."""

    prompt: str
    completion: str
    rest: str  # what the template writes after the stop token, such as a newline
    history: Chat  # what the prompt was rendered from


class ChatWriter:
    """Writes one chat under its template."""

    def __init__(self, template: ChatTemplate, chat: Chat, source: str, notes: Notes) -> None:
        self.template = template.for_tools if chat.tools else template
        self.reasoning = self.template.reasoning
        self.source = source
        self.notes = notes
        self.chat = self.template.checked(chat, source, notes)
        self.turns = self.chat.messages
        self.answers = chat.answers
        self.handed_over = [self.template.handed_over(turn) for turn in self.turns]
        self._pairs: dict[int, Pair] = {}

        # No server asks for a greeting that opens a chat, so it is learned in the next answer's prompt.
        self.asked = list(dropwhile(self._is_greeting, self.answers[:-1])) + self.answers[-1:]

    def branches(self, is_too_long: Callable[[str], bool]) -> list[Branch]:
        """In the order of the turns. They end once a prompt `is_too_long` for any answer to follow it."""
        sequence = self._try_ending_with(self.answers[-1]) if self._keeps_history() else None
        if sequence:  # so no other prompt need be rendered, which would cost the square of the turns
            return [sequence]

        self._note("rewrites earlier turns, so each is learned in a branch of its own, after the prompt it is served")
        branches: list[Branch] = []
        for i in self.asked:
            prompt, completion, rest, _ = self.pair(i)
            answers = [(len(prompt), len(prompt) + len(completion))]
            if i == self.asked[0] != self.answers[0]:
                answers = self._ending_with(i).answers
            if branches and prompt.startswith(branches[-1].text[: branches[-1].answers[-1][1]]):
                answers = branches.pop().answers + answers  # it extends the pair before it
            branches.append(Branch(prompt + completion + rest, answers))
            if self.turns[i - 1]["role"] == "user" and is_too_long(prompt):  # only a question shortens a history
                break
        return branches

    def pair(self, i: int) -> Pair:
        if i not in self._pairs:
            history, prompt = self._prompt(i)
            written, rest = self._written(self.turns[i], history, prompt)
            if i == self.answers[-1] and i + 1 < len(self.turns):
                written, rest = self._with_later_turns(i, prompt, written, history)
            written = self._with_nothing_lost(i, written, prompt)
            self._pairs[i] = Pair(prompt, self._going_on_from(prompt, written), rest, history)
        return self._pairs[i]

    def prompt(self) -> str:
        """What a server sends for the answer that follows the whole chat."""
        return self.template.render(replace(self.chat, messages=self.handed_over), self.source, prompt=True)

    @property
    def variables(self) -> dict[str, Any]:
        """The template's, for the last answer that has been written."""
        return self._pairs[max(self._pairs)].history.variables

    # The prompt.

    def _prompt(self, i: int) -> tuple[Chat, str]:
        """The turns before answer i, as the template is given them, and their text."""
        history = replace(self.chat, messages=self.handed_over[:i])
        if i == 0:  # a chat of one answer has no prompt, but for what the template puts first
            text = self.template.render(replace(history, messages=[ASSISTANT_TURN]), self.source)
            header = text.partition(ANSWER)[0].removesuffix(self.reasoning.lead)
            return history, self.reasoning.without_thought(header)

        if self.reasoning.is_in_round(self.turns, i):
            history = self.template.with_thinking_on(history, self.source, self.notes)
        prompt = self.template.render(history, self.source, prompt=True)
        if self.reasoning.key is None and THINKS_TWICE.search(prompt):
            # SmolLM3's writes an empty thought before each earlier answer, whose own reasoning must then go.
            turns = [self.template.handed_over(self.reasoning.left_out(turn)) for turn in self.turns[:i]]
            history = replace(history, messages=turns)
            prompt = self.template.render(history, self.source, prompt=True)
        if self._has_reasoning(i) and self.reasoning.is_closed_by(prompt):
            self._note("prompts for no reasoning, so an answer that has some follows an open thought instead")
            prompt = self.reasoning.without_thought(prompt) + self.reasoning.opening
        return history, prompt

    def _is_greeting(self, i: int) -> bool:
        before = self.handed_over[:i]
        return all(turn["role"] != "user" for turn in before) and not (i and self.template.try_sample(before, True))

    def _has_reasoning(self, i: int) -> bool:
        return self.reasoning.is_in(self.turns[i])

    # The completion.

    def _written(self, turn: Message, history: Chat, prompt: str | None = None) -> tuple[str, str]:
        """What an answer adds to its prompt as the last turn: through its stop token, and what follows that."""
        turn = self.template.handed_over(turn)
        header = self.reasoning.without_thought(prompt or "")
        text = ""
        if prompt is not None and history.messages and history.messages[-1]["role"] != "user":
            text = self.template.render(replace(history, messages=[*history.messages, turn]), self.source)
        if text.startswith(header) and text:
            text = text.removeprefix(header)
        else:  # a short question stands in for the history, which a template may rewrite once the answer is there
            tools = SAMPLE_TOOLS if history.tools else self.template.sample_tools
            stand_in = Chat([USER_TURN, turn], tools, history.variables)
            text = self.template.after_header(self.template.render(stand_in, self.source), history.variables)
        end = max((stop.end() for stop in self.template.any_stop.finditer(text)), default=len(text.rstrip()))
        return text[:end], text[end:]

    def _with_nothing_lost(self, i: int, written: str, prompt: str) -> str:
        """Reasoning that the template deletes is put back. Any other loss is an error."""
        turn = self.turns[i]
        content = turn["content"].strip()
        reasoning, text = self.reasoning.split(content)
        if THINKS_TWICE.match(written.lstrip().removeprefix(THINK).lstrip()):  # an empty thought, and then the row's
            written = self._as_own(self.reasoning.without_empty_thought(written), prompt)
        elif reasoning:
            written = self.reasoning.without_empty_thought(written)
        has_text = without_spaces(text) in without_spaces(written)
        has_reasoning = not reasoning or self.reasoning.closing.strip() in written

        if "tool_calls" in turn:
            if not has_reasoning and self.reasoning.is_opened_by(prompt):
                return with_reasoning(reasoning, written.lstrip())
            if not has_reasoning and i + 1 == len(self.turns):
                raise self._error(f"drops the reasoning beside the tool calls of message {i + 1}. Remove it")
            if not has_reasoning:
                self._note(DROPS_REASONING)
        elif not text:
            raise UserError(f"{self.source}: message {i + 1} has no answer after its reasoning. Add one, or remove it.")
        elif END_THINK in content and not (has_text and END_THINK in written) and not self.reasoning.key:
            return self._as_own(content, prompt) + self.template.end_of_answer
        elif has_text and not has_reasoning and self.reasoning.key:
            return self.reasoning.opening + reasoning + self.reasoning.closing + written
        elif not (has_text and has_reasoning):
            raise self._error(f"drops or changes some of message {i + 1}. Remove that part")
        return written

    def _as_own(self, content: str, prompt: str) -> str:
        """A row's own <think>, and the line break after it, give place to the prompt's."""
        return content.removeprefix(THINK).lstrip() if self.reasoning.is_opened_by(prompt) else content

    def _going_on_from(self, prompt: str, written: str) -> str:
        """The answer, less the tags that the prompt has written for it, and with the one that it leaves to it."""
        reasoning = self.reasoning
        thought = reasoning.thought_at_end(prompt)
        if not reasoning.is_opened_by(prompt):
            if written.startswith(thought):
                return written.removeprefix(thought)
            return reasoning.without_empty_thought(written)

        if written.startswith(thought) and not written.startswith(thought + THINK):
            return written.removeprefix(thought)
        while written.lstrip().startswith(thought.strip()):
            written = written.lstrip().removeprefix(thought.strip()).lstrip()
        if reasoning.closing.strip() in written:
            return written
        self._note("opens a thought in its prompt, so an answer with no reasoning is trained to close it at once")
        return reasoning.closing.lstrip() + written.lstrip()

    def _with_later_turns(self, i: int, prompt: str, written: str, history: Chat) -> tuple[str, str]:
        """A chat may go on after its last answer, as with a question that got none. That is kept, and not learned."""
        turns = [*history.messages, _marked(self.handed_over[i]), *self.handed_over[i + 1 :]]
        whole = self.template.render(replace(history, messages=turns), self.source)
        if "tool_calls" in self.turns[i]:
            calls, _ = self._written(self.reasoning.left_out(self.turns[i]), history)
            _, is_found, rest = whole.rpartition(self.reasoning.without_empty_thought(calls).lstrip())
        else:
            _, is_found, rest = whole.rpartition(MARK)
            ending = self.template.end_of_turn.match(rest)
            rest = rest[ending.end() :] if ending else rest
        plain = self.reasoning.without_empty_thought(written)
        is_plain = whole.replace(MARK, "").startswith(self.reasoning.without_thought(prompt) + plain)
        return plain if is_plain else written, rest if is_found else ""

    # One sequence: the last pair, with the earlier answers found in its prompt. A first reading can stop here.

    def sequence(self) -> Branch:
        """For a chat that may not have branches. Its earlier answers are learned as its last prompt has them."""
        return self._ending_with(self.answers[-1])

    def _keeps_history(self) -> bool:
        """A template treats turns of one kind alike, and rewrites old ones first. So each kind's first one tells."""
        *earlier, last = self.asked
        if not earlier:
            return True
        kinds = [(turn["role"], "tool_calls" in turn, self.reasoning.is_in(turn)) for turn in self.turns]
        first_of_kind = {tuple(kinds[max(0, i - 1) : i + 2]): i for i in reversed(earlier)}
        history = self.pair(last).prompt
        for i in first_of_kind.values():
            prompt, completion, _, _ = self.pair(i)
            # Qwen3's puts an empty thought before a last answer alone. That is no reason to split a chat.
            if not history.startswith((prompt + completion, prompt + self.reasoning.without_empty_thought(completion))):
                return False
        return True

    def _ending_with(self, last: int) -> Branch:
        sequence = self._try_ending_with(last)
        if sequence is None:
            raise self._error("rewrites earlier answers so that they cannot be found. Set data.supervise=last_answer")
        return sequence

    def _try_ending_with(self, last: int) -> Branch | None:
        prompt, completion, rest, _ = self.pair(last)
        spans = [] if last == self.answers[0] else self._find_earlier_answers(last)
        if spans is None:
            return None
        return Branch(prompt + completion + rest, [*spans, (len(prompt), len(prompt) + len(completion))])

    def _find_earlier_answers(self, last: int) -> list[Span] | None:
        """A question may have the same words as an answer. So the answers are looked for with a MARK at their ends."""
        prompt, _, _, history = self.pair(last)
        marked = self.template.render(
            replace(history, messages=list(map(_marked, history.messages))), self.source, True
        )
        if not prompt.startswith(self.reasoning.without_thought(marked.replace(MARK, ""))):
            return None

        spans = []
        position = 0  # in `marked`
        n_marks = 0  # before that position
        thoughts: dict[object, str] = {}  # what the prompt ends in for each kind of answer, such as <think>
        for i, turn in enumerate(self.turns[:last]):
            if turn["role"] != "assistant" or not (turn["content"].strip() or "tool_calls" in turn):
                continue
            found = self._find_turn(turn, history, marked, position)
            if found is None:
                return None
            start, position = found

            kind = (self.turns[i - 1]["role"], self._has_reasoning(i))
            if kind not in thoughts and i in self.asked:
                thoughts[kind] = self.reasoning.thought_at_end(self._prompt(i)[1])
            thought = thoughts.get(kind)
            empty = self.reasoning.empty.match(marked, start)
            has_lost_its_reasoning = empty and self._has_reasoning(i)
            if thought is not None and marked.startswith(thought, start) and not has_lost_its_reasoning:
                start += len(thought)
            elif empty:  # no prompt leaves this to the model
                start = empty.end()
            start -= n_marks
            n_marks += "tool_calls" not in turn
            if turn.get("weight", 1):
                spans.append((start, position - n_marks))
        return spans

    def _find_turn(self, turn: Message, history: Chat, marked: str, position: int) -> Span | None:
        """Its next place in the marked history, which may have left out its reasoning, or given it another ending."""
        limit = marked.find(MARK, position) + 1 or len(marked)
        for form in (turn, self.reasoning.left_out(turn)):
            written, _ = self._written(_marked(form), history)
            text, mark, _ = written.partition(MARK)
            plain = self.reasoning.without_empty_thought(text)
            for wanted in (text + mark, plain + mark, plain.lstrip() + mark):
                start = marked.find(wanted, position, limit)
                if start < 0:
                    continue
                if self.reasoning.is_in(turn) and self.reasoning.closing.strip() not in plain:
                    self._note(DROPS_REASONING)
                end = start + len(wanted)
                return start, self._after_stop_token(marked, end) if mark else end
        return None

    def _after_stop_token(self, text: str, position: int) -> int:
        """gpt-oss's template ends an earlier answer as it ends a thought. A model that learned that would not stop."""
        ending = self.template.end_of_turn.match(text, position)
        if ending and ending[1] != self.template.stop_token and ending[1] in self.reasoning.closing:
            self._note(f"writes no {self.template.stop_token} after an earlier answer, so only its text is learned")
            return position
        return ending.end() if ending else position

    def _note(self, remark: str) -> None:
        self.template.note(self.source, remark, self.notes)

    def _error(self, problem: str) -> UserError:
        return self.template.error(self.source, problem)


def _marked(turn: Message) -> Message:
    """An answer, with MARK at the end of its text. A turn of calls has no one end, and is unlike any question."""
    content = turn["content"]
    if turn["role"] != "assistant" or "tool_calls" in turn or not content:
        return turn
    if isinstance(content, list):  # parts, of which the text is the last
        return turn | {"content": [*content[:-1], content[-1] | {"text": content[-1].get("text", "") + MARK}]}
    text = content.rstrip()  # so that a template can still trim it
    return turn | {"content": text + MARK + content[len(text) :]} if text else turn
