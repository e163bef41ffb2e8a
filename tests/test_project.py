"""The entry points, the wheel, and the rules that keep the package in shape."""

import ast
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.support import ROOT

LAYERS = ["kernels", "ops", "layers", "models", "weights", "training", "results", "api", "cli"]
SHIPPED = (".py", ".yaml", ".jsonl")
REFERENCES = ["transformers", "peft", "trl", "bitsandbytes", "accelerate"]
ENTRIES = {
    "train.py": [sys.executable, "train.py"],
    "python -m": [sys.executable, "-m", "minitune", "train"],
    "minitune": [str(Path(sys.executable).with_name("minitune")), "train"],
}


@pytest.mark.parametrize("entry", ENTRIES)
def test_each_entry_point_exits_with_2_and_one_line(entry):
    if not Path(ENTRIES[entry][0]).exists():
        pytest.skip("minitune is not installed")
    arguments = ["train.seed=1", "--config", "configs/quickstart.yaml", "train.lrr=1"]
    done = subprocess.run([*ENTRIES[entry], *arguments], cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr == "error: unknown key train.lrr. Did you mean train.lr?\n"


def test_the_wheel_runs_the_quickstart_without_the_references_extras_or_triton(tiny, tmp_path):
    source, unpacked = tmp_path / "source", tmp_path / "unpacked"
    for name in ("minitune", "kernels", "configs", "tests", "examples", "benchmarks"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", "train.py"):
        shutil.copy(ROOT / name, source)
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        wheel.extractall(unpacked)
    expected = {p.relative_to(ROOT) for p in ROOT.glob("minitune/**/*.py")} - {Path("minitune/kernels/__init__.py")}
    expected |= {"minitune" / p.relative_to(ROOT) for p in ROOT.glob("kernels/*.py")}
    expected |= {"minitune" / p.relative_to(ROOT) for p in ROOT.glob("configs/**/*") if p.suffix in SHIPPED}
    assert {p.relative_to(unpacked) for p in unpacked.glob("**/*") if p.suffix in SHIPPED} == expected
    assert not (ROOT / "kernels" / "__init__.py").exists()

    script = (
        f"import sys; sys.modules.update(dict.fromkeys({[*REFERENCES, 'triton', 'matplotlib', 'pyarrow']}))\n"
        f"import minitune.cli; assert minitune.cli.__file__.startswith({str(unpacked)!r})\n"
        f"sys.exit(minitune.cli.main(['train', '--config', 'quickstart', 'model.name={tiny}', 'train.steps=1']))"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=unpacked, capture_output=True, text=True)
    assert done.returncode == 0 and (unpacked / "runs" / "quickstart" / "adapter").is_dir(), done.stderr


def test_imports_point_one_way():
    wrong = []
    for path in ROOT.glob("minitune/**/*.py"):
        here = path.relative_to(ROOT / "minitune").parts[0].removesuffix(".py")
        nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
        names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
        names += [f"{n.module}.{alias.name}" for n in nodes if isinstance(n, ast.ImportFrom) for alias in n.names]
        banned = set(
            LAYERS[LAYERS.index(here) + 1 :] if here in LAYERS else [] if here in ("__main__", "__init__") else LAYERS
        )
        if here in LAYERS[:4]:
            banned |= {"data", "config", "config_reader"}
        for name in names:
            first, second = [*name.split("."), ""][:2]
            if first in [*REFERENCES, "kernels"] or (first == "minitune" and second in banned):
                wrong.append(f"{path.name} imports {name}")
    assert not wrong
