"""`train.samples`: the model's own answers to a few held-out prompts, to compare before and after training."""

from torch import Tensor

from minitune.batch import Batch
from minitune.data.example import Example
from minitune.distributed.ranks import Ranks
from minitune.errors import printable
from minitune.runs.job import Job
from minitune.runs.last_message import last_message, without_markers
from minitune.sampling.kv_cache import KVCache
from minitune.sampling.sampler import Sampling, generate

MAX_TOKENS = 24  # few, because under FSDP each one gathers the whole model
MAX_CHARACTERS = 200  # that are shown of a prompt, and of the expected answer


class Samples:
    """The first few held-out examples, and what the model answered to them when this was made."""

    def __init__(self, job: Job, ranks: Ranks) -> None:
        self.learner = job.learner
        self.tokenizer = job.source.tokenizer
        self.template = job.data.template
        self.stop_tokens = job.stop_tokens
        self.ranks = ranks
        self.examples = job.data.eval[: job.config.train.samples]
        self.answers_before = [self._answer(example) for example in self.examples]

    def show_before_and_after(self) -> None:
        for example, answer_before in zip(self.examples, self.answers_before, strict=True):
            prompt, expected = self._texts(example)
            if len(prompt) > MAX_CHARACTERS:
                prompt = "..." + prompt[-MAX_CHARACTERS:]
            answer_after = self._answer(example)

            print(printable(example.source))
            _print_line("prompt", prompt)
            _print_line("before", answer_before)
            _print_line("after", answer_after)
            _print_line("expected", expected[:MAX_CHARACTERS])

    def _texts(self, example: Example) -> tuple[str, str]:
        """The last message of the prompt, and the expected answer."""
        prompt_tokens, expected_tokens = _prompt_and_answer(example)
        expected = self.tokenizer.decode([token for token in expected_tokens if token not in self.stop_tokens])
        if self.template is None:
            return self.tokenizer.decode([token for token in prompt_tokens if token != self.tokenizer.bos]), expected
        prompt = self.tokenizer.decode(prompt_tokens)
        return last_message(prompt, self.template), without_markers(expected, self.template)

    def _answer(self, example: Example) -> str:
        """One that was cut short ends in dots."""
        self.learner.eval()
        prompt, _ = _prompt_and_answer(example)
        sampling = Sampling(MAX_TOKENS)
        long_after = self.learner.model.spec.long_after
        written = generate(self._next_logits, [prompt], self.stop_tokens, sampling, self.ranks.device, long_after)
        tokens = [token for _, token in written]
        if tokens[-1] in self.stop_tokens:
            return self.tokenizer.decode(tokens[:-1])
        return self.tokenizer.decode(tokens) + "..."

    def _next_logits(self, batch: Batch, kv_cache: KVCache) -> Tensor:
        """Every rank goes by rank 0's, to keep in step."""
        return self.ranks.broadcast(self.learner.next_logits(batch, kv_cache))


def _print_line(label: str, text: str) -> None:
    one_line = printable(text).replace("\n", "\\n")
    print(f"  {label:<9}{one_line}")


def _prompt_and_answer(example: Example) -> tuple[list[int], list[int]]:
    """The tokens before the first supervised span, and that span."""
    start = int(example.supervised.argmax())
    end = start
    while end < len(example) and example.supervised[end]:
        end += 1
    return example.tokens[:start].tolist(), example.tokens[start:end].tolist()
