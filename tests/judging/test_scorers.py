"""The built-in scorers, how a user's are found and called, and the intervals."""

import asyncio
import functools
import math
import sys

import numpy as np
import pytest
import torch

from minitune import UserError
from minitune.scorers.builtin import BUILT_IN
from minitune.scorers.judge import Mean
from minitune.scorers.scorer import Scorer, ScorerError, TrainerState, find_scorers
from minitune.scorers.user_code import as_settings

CALL = '<tool_call>{"name": "f", "arguments": {"a": 1, "b": "x"}}</tool_call>'
OTHER_CALL = '<tool_call>{"name": "g", "arguments": {}}</tool_call>'
CASES = {  # what was written, what was expected, and the score
    "exact_match": [
        (" a b\n", "a b", 1),
        ("A b", "a b", 0),
        ("<think>\nhm\n</think>\n\n4", "<think>other</think>4", 1),
        ("<think>4", "4", 0),
    ],
    "number": [
        ("First 3, then 72.", "She has 48 + 24 = <<48+24=72>>72.\n#### 72", 1),
        ("$1,234.50", "1234.5", 1),
        ("72, not 73", "72", 0),
        (r"So \boxed{72}, as step 3 shows.", "72", 1),
        (r"\boxed{\frac{3}{4}}", "0.75", 1),
        (r"\boxed{-\dfrac{1}{2}}", "-.5", 1),
        (r"\boxed{\$1{,}000 \text{ dollars}}", "1e3", 1),
        (r"\boxed{x + 1}", r"\boxed{x+1}", 1),
        (r"\boxed{x + 1}", "1", 0),
        (r"\boxed{2\pi}", "2", 0),
        ("It is \N{MINUS SIGN}3", "-$3", 1),
        ("pages 10-3", "-3", 0),
        ("1,2,3", "3", 0),
        ("Done...5", "5", 1),
        ("15%", "15", 1),
        ("3/0", "0", 0),
        ("9" * 5000, "9" * 4999 + "8", 0),
        ("12345678901234567891", "12345678901234567890", 0),
        ("<think>It is 5", "5", 0),
        ("none", "5", 0),
        ("5", "five", None),
    ],
    "valid_json": [
        ('{"a": [1, null]}', "", 1),
        ("{'a': 1}", "", 0),
        ('{"a": NaN}', "", 0),
        ('Sure: {"a": 1}', "", 0),
        ('```json\n{"a": 1}\n```', "{}", 0),
        ('```json\n{"a": 1}\n```', "```json\n{}\n```", 1),
        ("[" * 100_000, "", 0),
    ],
    "json_match": [
        ('{ "b": 2.0,\n"a": "x"}', '{"a": "x", "b": 2}', 1),
        ('{"a": true}', '{"a": 1}', 0),
        ('{"a": "1"}', '{"a": 1}', 0),
        ('{"a": 1, "b": null}', '{"a": 1}', 0),
        ("[2, 1]", "[1, 2]", 0),
        ("null", "null", 1),
        ("{", "null", 0),
        ("{}", "no JSON", None),
    ],
    "tool_call": [
        ('Let me see. {"name": "f", "parameters": {"b": "x", "a": 1.0}}', CALL, 1),
        (r'{"name": "f", "arguments": "{\"a\": 1, \"b\": \"x\"}"}', CALL, 1),
        (CALL.replace('"f"', '"h"'), CALL, 0),
        (CALL.replace('"x"', '"y"'), CALL, 0),
        (CALL[:30], CALL, 0),
        (OTHER_CALL + CALL, CALL + OTHER_CALL, 1),
        (CALL + CALL, CALL + OTHER_CALL, 0),
        (CALL + CALL, CALL, 0),
        (f"<think>{CALL}</think>No.", CALL, 0),
        ("Hi", "Hello", 1),
        ("Hi", "[f(x=2)]", 0),
        ("[f(1)]", "<function_calls>f(2)</function_calls>", 0),
        ("[f(2)]", "<function_calls>f(2)</function_calls>", 1),
        ("Hi", '[{"f": {"x": 1}}]', None),
        (OTHER_CALL, '<tool_call>{"name": "g"}</tool_call>', 1),
        (CALL, "Hello", 0),
        (CALL[:30], "Hello", 0),
        ("<think>Hm", "Hello", 0),
        (f"<think>{CALL}</think>Hi", "Hello", 1),
    ],
}


def scores_of(function, completions, expected=None):
    lists = {"prompts": completions, "completions": completions, "expected": expected or completions}
    scores, figures = Scorer("it", function)(
        lists, [f"rows.csv:{i + 2}" for i in range(len(completions))], TrainerState(7)
    )
    return scores | figures


@pytest.mark.parametrize("name", BUILT_IN)
@pytest.mark.parametrize("is_chat", [False, True])
def test_each_built_in_scorer(name, is_chat):
    written, expected, scores = map(list, zip(*CASES[name], strict=True))
    completions = [[{"role": "assistant", "content": text}] for text in written] if is_chat else written
    found = scores_of(BUILT_IN[name], completions, expected)["it"]
    assert list(zip(written, found, strict=True)) == list(zip(written, scores, strict=True))


def test_json_match_scores_each_field():
    written = ['{"a": 1, "b": 3}', "oops", '{"a": 1}']
    found = scores_of(BUILT_IN["json_match"], written, ['{"a": 1, "b": 2}', '{"a": 1, "b": 2}', '{"a": 1}'])
    assert found == {"it": [0, 0, 1], "it.a": [1, 0, 1], "it.b": [0, 0, None]}


def test_a_function_may_be_written_as_for_trl():
    async def waits(prompts, completions, trainer_state, log_metric, log_extra, **columns):
        log_metric("step", trainer_state.global_step)
        log_extra("text", completions)
        completions.clear()
        return [True, None]

    completions = ["a", "b"]
    assert scores_of(waits, completions) == {"it": [1, None], "it.step": 7} and completions == ["a", "b"]
    for array in (np.array, torch.tensor):
        assert scores_of(lambda completions, array=array: array([0.5, 2]), completions) == {"it": [0.5, 2]}


def test_async_scorers_share_one_loop():
    semaphore = asyncio.Semaphore(1)

    async def judged(text):
        async with semaphore:
            await asyncio.sleep(0)
            return len(text)

    async def limited(completions):
        return await asyncio.gather(*map(judged, completions))

    assert [scores_of(limited, ["a", "bb"]) for _ in range(2)] == [{"it": [1, 2]}] * 2


async def exits_later(completions):
    sys.exit(0)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda completions: 1 / 0, r"it raised ZeroDivisionError at .*test_scorers.py:\d+ "),
        (lambda completions: 1.0, "returned a float for 2 answers"),
        (lambda completions: [1.0], "returned 1 value for 2 answers"),
        (lambda completions: [1.0, math.nan], "rows.csv:3: the scorer it returned nan"),
        (lambda completions: [1e308, 1e308], r"rows.csv:2: the scorer it returned 1e\+308. Return a finite"),
        (lambda completions: sys.exit(), "it raised SystemExit"),
        (exits_later, r"test_scorers.py:\d+ \(it called exit"),
        (lambda completions: ["1", 1], "rows.csv:2: the scorer it returned '1'"),
    ],
)
def test_a_fault_names_the_scorer_and_the_place(function, words):
    with pytest.raises(ScorerError, match=words):
        scores_of(function, ["a", "b"])


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("exactmatch", "Did you mean exact_match"),
        ("gone.py:f", "gone.py: no such file"),
        ("mine.py:shrt", "mine.py has no function shrt. Did you mean short"),
        ("mine.py", "file.py:function"),
        ("mine.py:accuracy", "another figure is called accuracy"),
        ("number,mine.py:number", "another figure is called number"),
        ("broken.py:f", r"broken.py raised ModuleNotFoundError at broken.py:2 "),
        ("unfinished.py:f", r"unfinished.py raised SyntaxError .*line 1"),
        ("python:short", "was a function in a program"),
    ],
)
def test_a_scorer_that_cannot_be_found_is_refused(setting, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", [*sys.path])
    (tmp_path / "mine.py").write_text("def short(): ...\r\naccuracy = number = short\r\n", "utf-8-sig")
    (tmp_path / "broken.py").write_text("\nimport no_such_module\n")
    (tmp_path / "unfinished.py").write_text("def f(:\n")
    with pytest.raises(UserError, match=f"eval.metrics.*{words}"):
        find_scorers("eval.metrics", setting.split(","), {})


def test_a_function_goes_by_its_own_name():
    partials = [functools.partial(scores_of, n) for n in (1, 2)]
    functions = ["number", *partials, lambda: 0, lambda: 1]
    scorers = find_scorers("metrics", *as_settings(functions))
    assert [scorer.name for scorer in scorers] == ["number", "scores_of", "scores_of_2", "lambda", "lambda_2"]
    assert [scorer.function for scorer in scorers[1:]] == functions[1:]


@pytest.mark.parametrize(
    ("right", "count", "interval"),
    [(81, 263, (0.2553, 0.3662)), (15, 148, (0.0624, 0.1605)), (0, 20, (0.0, 0.1611)), (1, 29, (0.0061, 0.1718))],
)
def test_a_rates_interval_is_wilsons(right, count, interval):
    """The examples of Newcombe (1998), Statistics in Medicine 17, table I."""
    mean = Mean.of([1.0] * right + [0.0] * (count - right))
    assert (mean.low, mean.high) == pytest.approx(interval, abs=5e-5)


def test_how_a_mean_is_reported():
    assert str(Mean.of([1.0] * 16 + [0.0] * 4)) == "16 of 20, 80% (58% to 92%)"
    assert str(Mean.of([1.0, 3.0] * 50)) == "2 (1.803 to 2.197)" and str(Mean.of([2.5])) == "2.5"
