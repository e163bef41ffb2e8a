"""Whether an answer has the value that was expected. math-verify reads and compares the maths, and this finds it:

    a box, or tags      \\boxed{3\\sqrt{5}}                 what is in the last one
    maths alone         3\\sqrt{5}                         all of it
    a worked solution   ... so she has 18 eggs.           its last number, or the formula that this is a part of

Two plain numbers are compared here, exactly, since math-verify rounds, and knows no spreadsheet's way to write one.
"""

import json
import re
from contextlib import suppress
from decimal import Decimal

from minitune.data.rows.numbers import SPREADSHEET_ERROR
from minitune.scorers.verifier import verify

# Telling a worked solution from maths alone.
MATHS_WORD = r"(?:or|and|pi|ln|log|sin|cos|tan|inf)\b"
# Letters that stand beside no operator, so not the xy in `x^2 + xy`.
WORD = r"(?<![\w\\{^_+\-*/=(])(?<![-+*/=] )(?!" + MATHS_WORD + r")[A-Za-z]{2,}\b(?![({^_]| ?[-+*/=])"
# A word, or two letters of another alphabet, or what only a solution's layout has.
PROSE = re.compile(rf"{WORD}|[^\W\dA-Za-z_α-ωΑ-Ω]{{2}}|[A-Za-z]:|##|<<|[\"\n]")
LATEX_TEXT = re.compile(r"\\(text|math|mbox)\w*\{[^{}]*\}|\\begin\{.*\\end\{\w+\}", re.DOTALL)

# Finding the answer in a solution.
DIGITS = r"[0-9]+(?:[.,:/\u00a0\u202f][0-9]+)*|(?<![\w.])\.[0-9]+"
NUMBER = re.compile(rf"(?:(?<![A-Za-z0-9)])-\$?)?(?:{DIGITS})(?:[eE][-+]?[0-9]{{1,3}}\b)?")
FORMULA = re.compile(r"\$\$?([^$\n]+)\$|\\\((.{1,1000}?)\\\)|\\\[(.{1,1000}?)\\\]", re.DOTALL)
IS_LATEX = re.compile(r"\\[dt]?frac|\\sqrt|\\pi|π|\^")
UNIT = re.compile(rf"(?<=[0-9])(\s+(?!{MATHS_WORD})[A-Za-z]{{2,}})+$")
TAGGED = re.compile(r"(?s:.*)<answer>(.*?)</answer>", re.DOTALL)
ANNOUNCED = re.compile(r"(?s:.*)(?:[Aa]nswer is\b:?|[Aa]nswer:|####) *(.*\w.*)")

# What people and models type -> what math-verify reads.
SPELLINGS = {
    r"\\[!,]|\*\*(?![0-9(])|(?<![0-9)])\*\*|\\\$|[€£¥₹]": "",  # thin spaces, Markdown's bold, and currencies
    r"\{,\}": ",",
    "[\N{MINUS SIGN}\N{EN DASH}]": "-",
    "°[CF]?": r"^\\circ",
    r"(?<=[0-9])( ?([cmk]m|ft|in|units?)| m)\^\{?[23]\}?|(?<=[0-9]) ?(km|mi)/hr?\b|(?<=[0-9]) m/s\b": "",  # units
    r"(?<![\\A-Za-z])(pi|ln|log|sin|cos|tan)\b(?! [a-z]{2})": r"\\\1",
    r"(?<![\\A-Za-z])inf\b": r"\\infty",
    r"(?<=[0-9]) ?(?:\\times|\\cdot|×) ?10\^(?:\{(-?[0-9]{1,3})\}|(-?[0-9]{1,3}))": r"E\1\2",  # powers of ten
    r"√([0-9]+)": r"\\sqrt{\1}",
    r"(?<![0-9.,/])([0-9]+) ([0-9]+)/([0-9]+)\b": r"\1\\frac{\2}{\3}",  # 1 1/2
}
# The marks between thousands, and the decimal point. The first that fits is taken, so 1,500 is 1500 and 1.500 is 1.5.
CONVENTIONS = [("[,\\s'’]", r"\."), ("[.\\s'’]", ",")]
LONGEST = 1000  # characters. Anything longer is right only if it is the very same text.


def score(answer: str, expected: str) -> float | None:
    """None, if `expected` has no maths."""
    with suppress(ValueError, TypeError):  # a list of its parts, as in some data sets
        expected = ", ".join(json.loads(expected)) if expected.startswith('["') else expected
    wanted = None if SPREADSHEET_ERROR.fullmatch(expected) else final_maths(expected)
    if wanted is None:
        return None
    got = final_maths(answer)
    if got is None:
        return 0.0
    as_in_accounts = re.sub(r"\A\(\$?([0-9]+(,[0-9]{3})*(\.[0-9]+)?)\)\Z", r"-\1", wanted)  # (3) is -3
    return float(got == wanted or _are_equal(got, as_in_accounts))


def final_maths(text: str) -> str | None:
    text = re.sub(r"\d", lambda digit: str(int(digit[0])), text.strip())  # any script's
    for spelling, usual in SPELLINGS.items():
        text = re.sub(spelling, usual, text)
    found = _last_box(text)
    if found is None:
        tagged = TAGGED.match(text)
        found = tagged[1].strip() if tagged else text
        announced = ANNOUNCED.fullmatch(found)
        if announced and not _is_prose(announced[1]):
            found = announced[1]
        elif _is_prose(found):
            found = _last_formula(found)
    return UNIT.sub("", found.strip().removesuffix(".").strip("$ ")) or None


def _is_prose(text: str) -> bool:
    return PROSE.search(LATEX_TEXT.sub("", text)) is not None


def _last_box(text: str) -> str | None:
    _, found, rest = text.rpartition("\\boxed{")
    depth = 1
    for end, character in enumerate(rest if found else ""):
        depth += {"{": 1, "}": -1}.get(character, 0)
        if depth == 0:
            return rest[:end]
    return None


def _last_formula(text: str) -> str:
    numbers = list(NUMBER.finditer(text))
    for match in reversed(list(FORMULA.finditer(text))):
        formula = match[match.lastindex or 0].strip()
        has_last_number = not numbers or match.start() <= numbers[-1].start() < match.end()
        if has_last_number and not _is_prose(formula):  # or else the dollar signs were money's
            result = LATEX_TEXT.sub("", formula.rpartition("=")[2])
            return formula if _plain_number(result) is None else result
    if not numbers:
        return ""
    last = numbers[-1]
    before = re.split(r"[\s$=:]", text[max(0, last.start() - LONGEST) : last.start()])[-1]
    word = before + re.split(r"[\s$]", text[last.start() :], maxsplit=1)[0]
    return word.rstrip(".,") if IS_LATEX.search(word) and not _is_prose(word) else last[0]


def _are_equal(got: str, wanted: str) -> bool:
    if max(len(got), len(wanted)) > LONGEST:
        return False
    values = _plain_number(got), _plain_number(wanted)
    if None not in values and (values[0] == values[1] or "%" not in got + wanted):
        return values[0] == values[1]
    return verify(_readings(wanted), _readings(got))


def _plain_number(text: str) -> Decimal | None:
    text = text.replace("$", "").removesuffix("%").removesuffix("\\").strip()
    for thousands, point in CONVENTIONS:
        whole = rf"[1-9][0-9]{{0,2}}(?:{thousands}[0-9]{{3}})+|[0-9]*"
        match = re.fullmatch(rf"([-+]?)({whole})(?:{point}([0-9]+))?([eE][-+]?[0-9]{{1,3}})?", text)
        if match and (match[2] or match[3]):
            sign, digits, decimals, exponent = match.groups("")
            return Decimal(f"{sign}{re.sub('[^0-9]', '', digits)}.{decimals}{exponent}")
    return None


def _readings(text: str) -> tuple[str, ...]:
    """`1,5` is a decimal to a spreadsheet, and two answers to a mathematician."""
    value = None if "%" in text else _plain_number(text)
    if value is None:
        return (text,)
    return (f"{value:f}", text) if "," in text else (f"{value:f}",)
