"""`number`, against math-verify and against GSM8K's own answers."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

import minitune
from minitune.scorers import verifier
from tests.support import real

number = minitune.scorer("number")
CASES = [  # what is expected, some right answers, and some wrong ones
    (
        r"3\sqrt{5}",
        [r"\boxed{3\sqrt{5}}", r"So it is $\sqrt{45}$.", r"It is 3\sqrt{5}."],
        [r"\boxed{5}", "3", "It is 5"],
    ),
    (r"Then we get \boxed{2\pi} in step 3.", [r"\boxed{\pi \cdot 2}"], ["2", "3"]),
    (r"The area is $\frac{\pi}{4}$.", [r"\boxed{\pi/4}"], ["4"]),
    ("1.5", [r"\boxed{1\frac{1}{2}}", "1 1/2", "Es sind 1,5 Liter", "3/2"], ["1/2", "15"]),
    (r"\frac12", ["0.5", r"\boxed{\frac12}", "1/2"], ["12", "2"]),
    ("18", [r"\boxed{18^{\circ}}", r"\boxed{x = 18}", "18°", "**18**", "１８", "A: 18.0"], ["A: 17.9999999999"]),
    ("x = 18", ["18", r"\boxed{18 red eggs}"], ["1"]),
    ("-3", ["答案是-3", "答案是-3。", "Ответ: −3"], ["答案是3", "pages 10-3"]),
    ("1,5", ["1.5", r"\boxed{\frac32}", r"\boxed{1, 5}"], ["5", "15", "1"]),
    ("1.000,25", ["1000.25", "It is 1,000.25."], ["25", "1"]),
    ("1\u00a0234,50 €", ["1234.5"], ["50"]),
    ("1.5E+03", ["1500"], ["3"]),
    ("(3)", ["-3", "(3)"], ["3"]),
    ("12.5%", ["12.5", r"\boxed{12.5\%}", r"\boxed{0.125}"], ["5"]),
    ("(1,2)", [r"\boxed{\left( 1, 2 \right)}"], ["2", r"\boxed{(2,1)}", "-1.2"]),
    ("x^2 + xy", [r"\boxed{x(x + y)}"], ["2"]),
    (r"\text{Evelyn}", [r"\boxed{Evelyn}"], [r"\boxed{Angela}"]),
    (
        r"\frac{1}{2}",
        [r"<answer>\frac{1}{2}</answer>", r"So, 2 steps. The answer is \frac {1} {2}."],
        ["<answer>2</answer>"],
    ),
    ("x = 2 or x = 3", [r"\boxed{x = 2 \text{ or } x = 3}"], [r"\boxed{3}"]),
    ("ln 2", [r"\boxed{\ln 2}"], ["2"]),
    ("pi/2", [r"\boxed{\pi/2}"], ["2", "It is 2π"]),
    ("(1, inf)", [r"\boxed{(1, \infty)}"], ["1"]),
    ("The area is 24 cm^2.", ["24", "24 cm^2", "24 km/h", "It is 24°C"], ["The area is 99 cm^2."]),
    (r"1.6 \times 10^{-19}", ["1.6e-19", r"It is 16 \times 10^{-20} C"], [r"\boxed{6.6 \times 10^{-34}}", "19"]),
    ("84", ["She got 84 correct answers.", "So 84 is the answer."], []),
    ("18", [r"So \(\text{Total} = 9 + 9 = 18 \text{ eggs}\)."], ["The answer is \N{EN DASH}18"]),
    ("3:30 pm", ["At 3:30."], ["30"]),
    ("8", ["It costs $5, and then $3, so $8 in all.", r"So \(5 + 3 = 8\) eggs."], ["It costs $8 and $5"]),
]


@pytest.mark.parametrize(("expected", "right", "wrong"), CASES)
def test_an_expected_answer_is_read_whole(expected, right, wrong):
    answers = [expected, *right, *wrong]
    found = dict(zip(answers, number(completions=answers, expected=[expected] * len(answers)), strict=True))
    assert found == dict.fromkeys([expected, *right], 1) | dict.fromkeys(wrong, 0)


@pytest.mark.parametrize("cell", ["#DIV/0!", "#N/A", "#VALUE!", "#NAME?", "#WERT!"])
def test_a_spreadsheets_error_is_a_bad_row(cell, job, capsys):
    assert number(completions=["0"], expected=[cell]) == [None]
    (job.folder / "sums.csv").write_text(f"question,answer\nA?,1\nB?,{cell}\n")
    said = job.refusal(capsys, f"data.train={job.folder / 'sums.csv'}", "train.objective=grpo", "grpo.rewards=number")
    assert f"sums.csv:3: the answer is {cell}, a spreadsheet's error" in said


@pytest.mark.slow
def test_an_answer_that_has_no_end_is_wrong_in_any_thread():
    endless = ["9^{9^{9^{9}}}", "(10^{10})!", "(" * 400 + "1" + ")" * 400, "1+" * 10**5 + "1", "$" * 10**5, "a" * 10**5]
    with ThreadPoolExecutor() as thread:
        scores = thread.submit(number, [*endless, r"\frac42"], ["2"] * 7)
        assert scores.result(timeout=100) == [0] * 6 + [1]


@pytest.mark.slow
def test_the_verifier_starts_again_once_it_has_ended():
    assert number([r"\sqrt{49}"], ["7"]) == [1]
    verifier._worker().kill()
    verifier._worker().wait()
    assert number([r"\sqrt{64}"], ["8"]) == [1]


@pytest.mark.slow
def test_math500():
    import math_verify

    rows = json.loads(real("tasks/math500_qwen3_answers.json").read_text())
    answers, predictions = ([row[key] for row in rows] for key in ("answer", "prediction"))
    theirs = [
        math_verify.verify(math_verify.parse(f"${a}$"), math_verify.parse(p))
        for a, p in zip(answers, predictions, strict=True)
    ]
    assert number(predictions, answers) == theirs and all(number(answers, answers))


def test_gsm8k():
    solutions = [json.loads(line)["answer"] for line in real("data/gsm8k-test.jsonl").read_text().splitlines()]
    as_written = [solution.replace("####", "A:") for solution in solutions]
    assert all(number(as_written, solutions))
    assert not any(number([re.sub("[0-9]$", r"\g<0>.000000001", text) for text in as_written], solutions))


def test_a_list_is_read_as_its_items():
    assert number([r"\boxed{0.5}", "2"], [[r"\frac{1}{2}"]] * 2) == [1, 0]
