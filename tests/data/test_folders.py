"""A folder, or the same files on the hub, gives the rows that `datasets` reads from it."""

import json
import re
import shutil

import pytest
import yaml

from minitune import UserError
from minitune.config import Source
from minitune.data.files.readers import read_records
from minitune.data.files.sources import find_files
from minitune.data.notes import Notes
from tests.data.test_compression import PACKERS, refusals_under_a_cap

datasets = pytest.importorskip("datasets")

GSM8K = """
- config_name: main
  data_files: [{split: train, path: main/train-*}, {split: test, path: main/test-*}]
- config_name: socratic
  data_files: [{split: train, path: socratic/train-*}, {split: test, path: socratic/test-*}]
"""
GSM8K_FILES = "main/train-0 main/test-0 socratic/train-0 socratic/test-0"
# name: (the card's configs, the files)
FOLDERS = {
    "two subsets": (GSM8K, GSM8K_FILES),
    "a marked default": (GSM8K + "  default: true\n", GSM8K_FILES),
    "a named default": (GSM8K.replace("name: main", "name: default"), GSM8K_FILES),
    "data_dir": (
        "[{config_name: a, data_dir: test_set}, {config_name: b, data_dir: ./b/}]",
        "test_set/x b/train b/dev",
    ),
    "data_dir and data_files": (
        "[{config_name: a, data_files: x.jsonl}, {config_name: b, data_dir: b, data_files: x*}]",
        "x b/x b/y",
    ),
    "stars": (
        "[{config_name: a, data_files: '*.jsonl'}, {config_name: b, data_files: 'd/**/x*'}, "
        "{config_name: c, data_files: d/**}]",
        "x test d/x d/ax d/e/x .h",
    ),
    "the card's order": ("[{config_name: a, data_files: [b.jsonl, ./a.jsonl, state.jsonl]}]", "a b c state"),
    "splits of any name": (
        "[{config_name: a, data_files: [{split: train, path: [test.jsonl]}, {split: more, path: train.jsonl}]}]",
        "train test",
    ),
    "aliases": ("[&a {config_name: a, data_files: x.jsonl}, {<<: *a, config_name: b}]", "x y"),
    "shards": (None, "data/train-00000-of-00001 data/train_gen-00000-of-00001 data/test-00000-of-00001 train_old"),
    "split folders": (None, "train/a train/test_cases test/train_like test/b"),
    "split files": (None, "train my-dev test_1 other"),
}


def write(folder, configs, files):
    """Each file has one row, its own name."""
    for name in files.split():
        path = folder / f"{name}.jsonl"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"text": name}) + "\n")
    if configs:
        (folder / "README.md").write_text(f"---\nlicense: mit\nconfigs: {configs}\n---\n# A data set\n---\n")
    return folder


def texts(path, subset=None, split=None, key="data.train", notes=None):
    files = find_files(key, Source(str(path), subset, split))
    return [record.columns["text"] for file in files for record in read_records(file, {"text"}, notes or Notes())]


@pytest.mark.parametrize("name", FOLDERS)
def test_files_are_chosen_as_datasets_chooses_them(name, tmp_path, hub):
    configs, files = FOLDERS[name]
    folder = hub.folder = write(tmp_path / "d", configs, files)
    hub.card = {"configs": yaml.safe_load(configs)} if configs else None
    for subset in [None, *(config["config_name"] for config in yaml.safe_load(configs or "[]"))]:
        try:
            builder = datasets.load_dataset_builder(str(folder), subset, cache_dir=str(tmp_path / "datasets"))
        except ValueError as error:
            assert "Config name is missing" in str(error)
            for path in (folder, "owner/tiny"):
                with pytest.raises(UserError, match="has several subsets"):
                    texts(path)
            continue
        for split, paths in builder.config.data_files.items():
            right = [(folder / path).resolve().relative_to(folder).with_suffix("").as_posix() for path in paths]
            asked = None if split == "train" else str(split)
            assert texts(folder, subset, asked) == texts("owner/tiny", subset, asked) == right


def test_a_part_of_a_data_set_and_a_stale_card(tmp_path, capsys):
    folder = write(tmp_path / "part", GSM8K, "socratic/train-0 socratic/test-0 mine/a")
    assert texts(folder) == ["socratic/train-0"] and "only the files of socratic" in capsys.readouterr().err
    assert texts(folder, key="data.eval") == ["socratic/test-0"] and texts(folder, "mine") == ["mine/a"]
    with pytest.raises(UserError, match="none of the files that its card lists for main"):
        texts(folder, "main")
    with pytest.raises(UserError, match=r"no subset mian\. Did you mean main"):
        texts(folder, "mian")
    assert texts(write(tmp_path / "stale", GSM8K, "a b")) == ["a", "b"] and "passed over" in capsys.readouterr().err


def test_a_listed_file_that_is_missing_is_reported(tmp_path, capsys):
    assert texts(write(tmp_path, "[{data_files: [a.jsonl, b.jsonl]}]", "a")) == ["a"]
    assert "not there, such as b.jsonl" in capsys.readouterr().err


def test_a_table_may_be_named_as_a_file_of_bookkeeping_is(tmp_path):
    (write(tmp_path, None, "city state") / "state.json").write_text("{}")
    assert texts(tmp_path) == ["city", "state"]


def test_the_usual_split_may_have_a_like_name(tmp_path):
    folder = write(tmp_path, None, "data/train_sft-00000-of-00001 data/dev-00000-of-00001")
    assert texts(folder) == ["data/train_sft-00000-of-00001"]
    assert texts(folder, key="data.eval") == ["data/dev-00000-of-00001"]
    with pytest.raises(UserError, match="has no split train"):
        texts(write(folder, None, "data/train_gen-00000-of-00001"))


def test_a_card_is_text_and_what_is_not_followed_is_reported(tmp_path, capsys):
    write(tmp_path, "[{config_name: no, data_dir: no, field: x}, {config_name: 1.10, data_dir: 1.10}]", "no/a 1.10/a")
    assert texts(tmp_path, "no") == ["no/a"] and "its card sets field" in capsys.readouterr().err
    assert texts(tmp_path, "1.10") == ["1.10/a"]
    (tmp_path / ".huggingface.yaml").write_text("configs: [{config_name: a, data_dir: no}]")
    assert texts(tmp_path) == ["no/a"]


@pytest.mark.parametrize(
    ("configs", "message"),
    [
        ("[{config_name: a", "its card is not valid YAML"),
        ("!!python/name:print", "its card is not valid YAML"),
        ("main", "`configs` is not a list of subsets"),
        ("[{data_files: {train: a.jsonl}}]", "an entry of `data_files` lacks its `split`"),
        ("[{data_dir: [a]}]", "a path in its card is not a text"),
    ],
)
def test_a_broken_card_is_named(configs, message, tmp_path):
    with pytest.raises(UserError, match=re.escape(f"README.md: {message}")):
        texts(write(tmp_path, configs, "a"))


def test_a_hostile_card_is_refused_quickly(tmp_path):
    def doubling(form):
        return "\n- &a0 {x: y}\n" + "".join(f"- &a{i + 1} " + form.replace("*", f"*a{i}") + "\n" for i in range(60))

    cards = [
        "[" * 500 + "]" * 500,
        "\n" + "- " * 10**6,
        doubling("[*, *]"),
        doubling("{<<: [*, *]}"),
        doubling("{? [*, *] : x}"),
        "&a [*a]",
        "x" * 2**24,
    ]
    said = refusals_under_a_cap([write(tmp_path / str(i), card, "a") for i, card in enumerate(cards)])
    assert len(said) == len(cards) and all("README.md: " in line and "past a limit" in line for line in said)


def test_copies_in_another_format_are_not_read_twice(tmp_path, capsys):
    write(tmp_path, None, "a")
    (tmp_path / "a.jsonl.zst").write_bytes(PACKERS["zst"]((tmp_path / "a.jsonl").read_bytes()))
    datasets.Dataset.from_dict({"text": ["a"]}).save_to_disk(tmp_path / "saved")
    assert texts(tmp_path) == ["a"] and "leaving out 2 likely copies" in capsys.readouterr().err


def test_a_saved_dataset(tmp_path):
    folder = tmp_path / "saved"
    datasets.Dataset.from_dict({"text": ["stale"]}).save_to_disk(tmp_path / "stale")
    datasets.Dataset.from_dict({"text": list("abcd")}).select([3, 0, 1]).save_to_disk(folder, num_shards=2)
    datasets.load_from_disk(folder).map(lambda row: {"text": "cached"})
    assert list(folder.glob("cache-*.arrow")) and texts(f"{folder}/*") == list("dab")
    shutil.copy(next(tmp_path.glob("stale/*.arrow")), folder)
    assert texts(folder) == texts(folder, key="data.eval") == list(datasets.load_from_disk(folder)["text"])

    (folder / "data-00001-of-00002.arrow").unlink()
    with pytest.raises(UserError, match=r"it lists data-00001-of-00002\.arrow, which is missing"):
        texts(folder)


def test_a_saved_dataset_dict(tmp_path):
    splits = {name: datasets.Dataset.from_dict({"text": [name]}) for name in ("train", "test", "train_extra")}
    datasets.DatasetDict(validation=splits["train"]).save_to_disk(tmp_path)  # it is left behind, and not listed
    datasets.DatasetDict(splits).save_to_disk(tmp_path)
    assert texts(tmp_path) == texts(tmp_path / "train") == ["train"]
    assert texts(tmp_path, key="data.eval") == ["test"] and texts(tmp_path, split="train_extra") == ["train_extra"]


def folder_of(folder, *names):
    """Each file has one row, its own name."""
    for name in names:
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".parquet"):
            datasets.Dataset.from_dict({"text": [name]}).to_parquet(path)
        else:
            forms = {".jsonl": json.dumps({"text": name}), ".json": json.dumps({"text": name}), ".csv": f"text\n{name}"}
            path.write_text(forms.get(path.suffix, name))
    return folder


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("faq.txt intro.txt train-timetable.txt", "faq.txt intro.txt train-timetable.txt"),
        ("README.md a.txt dev-guide.md unit-testing.md", "a.txt dev-guide.md unit-testing.md"),
        ("intro.txt test.txt train.txt", "train.txt"),
        ("a_test.txt a_train.txt", "a_train.txt"),
        ("test/a.md train/a.md", "train/a.md"),
        ("data.jsonl requirements.txt NOTES.md TODO.md", "data.jsonl"),
        ("data.jsonl training-notes.txt", "data.jsonl"),
        ("train.jsonl __old__/train.jsonl .backup/train.jsonl", "train.jsonl"),
        ("train.jsonl train.parquet", "train.parquet"),
        ("train.csv train.json train.jsonl", "train.jsonl"),
        ("train.jsonl train-00000-of-00001.parquet", "train-00000-of-00001.parquet"),
        ("a.jsonl b.csv", "a.jsonl b.csv"),
    ],
)
def test_a_folder_gives_every_document_and_no_copy_or_note(names, expected, tmp_path):
    assert texts(folder_of(tmp_path, *names.split())) == expected.split()


def test_documents_beside_a_table_are_refused(tmp_path):
    with pytest.raises(UserError, match=r"both text files, such as a\.txt, and tables, such as index\.csv"):
        texts(folder_of(tmp_path, "a.txt", "b.txt", "index.csv"))


def test_a_data_set_with_more_files_than_the_hub_describes(tmp_path, hub):
    hub.folder = write(tmp_path / "many", None, " ".join(f"part-{i}" for i in range(1200)))
    assert len(find_files("data.train", Source("owner/tiny"))) == 1200
