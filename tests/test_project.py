"""The entry points, the wheel, and the rules that keep the package in shape."""

import ast
import graphlib
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.support import ROOT

# Each may import those before it, and none after.
ORDER = [
    "errors",
    "io",
    "allocator",
    "hardware",
    "device",
    "image_ids",
    "batch",
    "config",
    "data",
    "kernels",
    "ops",
    "layers",
    "models",
    "sampling",
]
ORDER += [
    "distributed",
    "checks",
    "weights",
    "scorers",
    "agents",
    "training",
    "store",
    "frozen",
    "planner",
    "trainer",
    "run",
    "export",
]
ORDER += ["inference", "api", "cli"]
MODELS = {"kernels", "ops", "layers", "models", "sampling"}
SHIPPED = (".py", ".yaml", ".jsonl", ".csv", ".jinja")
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
    expected |= {Path("minitune/data/templates/chatml.jinja")}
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


def sources():
    """Each module's name and syntax tree."""
    for path in (*ROOT.glob("minitune/**/*.py"), *ROOT.glob("kernels/*.py")):
        name = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        yield name if name.startswith("minitune") else f"minitune.{name}", ast.parse(path.read_text(encoding="utf-8"))


def imports():
    """Each module's, also those inside a function or under TYPE_CHECKING."""
    trees, found = dict(sources()), {}
    for module, tree in trees.items():
        found[module] = {a.name for node in ast.walk(tree) if isinstance(node, ast.Import) for a in node.names}
        for node in (node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            found[module] |= {name if name in trees else node.module for name in names}
    return {module: names - {"minitune"} for module, names in found.items() if module != "minitune"}


def test_imports_point_one_way():
    wrong = []
    for module, names in imports().items():
        here = module.split(".")[1]
        banned = [*REFERENCES, "kernels"]
        banned += [f"minitune.{later}" for later in ORDER[ORDER.index(here) + 1 :]] if here != "__main__" else []
        banned += ["minitune.data", "minitune.config", "torch.distributed"] if here in MODELS else []
        banned += ["minitune.data.chats"] if module.startswith("minitune.data.files") else []
        wrong += [(module, name) for name in names for ban in banned if f"{name}.".startswith(f"{ban}.")]
    assert not wrong


def test_no_imports_form_a_circle():
    order = list(graphlib.TopologicalSorter(imports()).static_order())
    assert order.index("minitune.models.rotary") < order.index("minitune.models.spec")
    assert order.index("minitune.models.spec") < order.index("minitune.models.decoder")
