"""What reaches the screen, or a log file."""

import re
import unicodedata

import pytest

from minitune import UserError
from minitune.cli import main
from minitune.config.reader import KEYS, read_config
from minitune.errors import counted, printable
from minitune.io import progress
from minitune.run.summary import loss_text
from tests.support.jobs import write_jsonl

TITLE = "\x1b]0;TITLE\x07"
ESCAPED = r"\x1b]0;TITLE\x07"


def test_only_what_a_terminal_would_obey_is_escaped():
    reordering = {"LRE", "RLE", "PDF", "LRO", "RLO", "LRI", "RLI", "FSI", "PDI"}
    for character in map(chr, range(0x10000)):
        is_obeyed = (
            unicodedata.category(character) in ("Cc", "Cs") or unicodedata.bidirectional(character) in reordering
        )
        assert (printable(character) != character) == (is_obeyed and character not in "\n\t")
    assert printable(f"{TITLE}\u202e") == ESCAPED + r"\u202e" and str(UserError(TITLE)) == ESCAPED


def test_numbers_in_words():
    assert [counted(n, "example") for n in (0, 1, 1200)] == ["0 examples", "1 example", "1,200 examples"]
    assert [loss_text(loss) for loss in (6.714, 3e30)] == ["6.7140", "3.000e+30"]


def test_samples_show_messages_and_no_text_acts_on_the_terminal(job, capsys):
    data = write_jsonl(job.folder / f"{TITLE}.jsonl", [{"question": f"Why {TITLE}?", "answer": f"For {TITLE}."}])
    settings = f"data.eval={data}", f"output={job.folder / TITLE}", "data.system=Hush.", "train.steps=1"
    assert [job.exit_code(*settings, "train.samples=1") for _ in range(2)] == [0, 0]
    out, err = capsys.readouterr()
    assert f"  prompt   Why {ESCAPED}?\n" in out and f"  expected For {ESCAPED}.\n" in out and "\n1 step in " in out

    write_jsonl(data, [{TITLE: "a column that is not the question"}])
    assert job.exit_code(f"data.train={data}") == 2
    for arguments in (["selftest", TITLE], ["preview", "--limit", TITLE]):
        with pytest.raises(SystemExit):
            main(arguments)
    errors = capsys.readouterr().err
    assert errors.count(ESCAPED) >= 3 and not re.search("[\x1b\x07\r]", out + err + errors)


def test_one_loss_is_not_said_to_have_gone_anywhere(job, capsys):
    job.train("train.steps=1", "data.eval=null")
    assert f"Training loss was {job.metrics('loss')[0]:.4f} at step 1.\n" in capsys.readouterr().out


def test_a_log_gets_an_occasional_line_and_a_terminal_a_bar(monkeypatch, capsys):
    now = [0]
    with monkeypatch.context() as patch:
        patch.setattr(progress.time, "monotonic", lambda: now[0])
        for second in progress.progress(range(100), "counting"):
            now[0] = second + 1
    said = capsys.readouterr().err
    assert re.findall(r"^counting: .* (\d+)/100 ", said, re.MULTILINE) == ["30", "60", "90"] and "\r" not in said

    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    assert list(progress.progress("ab", "counting")) == ["a", "b"] and "\rcounting" in capsys.readouterr().err


def test_help_lists_every_key_and_its_examples_are_valid(capsys):
    with pytest.raises(SystemExit):
        main(["train", "--help"])
    examples, _, keys = capsys.readouterr().out.partition("examples:")[2].partition("\nkeys:")
    assert set(keys.replace(",", " ").split()) == set(KEYS)
    assert read_config(None, re.findall(r"\S+=\S+", examples)).model.quantize == "nf4"
