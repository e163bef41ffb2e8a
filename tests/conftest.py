import gc
import importlib.util
import os
import re

import pytest
import torch

if "PYTEST_XDIST_WORKER" in os.environ:  # PyTorch's threads spin while they wait, so too many slow every worker
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
# Triton reads this when it is imported, so one process has either the interpreter or a real GPU.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
HAS_TRITON = importlib.util.find_spec("triton") is not None
INTERPRETED = HAS_TRITON and os.environ.get("TRITON_INTERPRET") == "1"

if importlib.util.find_spec("hypothesis"):
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
    settings.load_profile("seeded")
pytest.register_assert_rewrite("tests.support")
pytest_plugins = ["tests.support.hub", "tests.support.ranks"]


def pytest_ignore_collect(collection_path, config):
    """`-m gpu` imports only the files with such tests, so a borrowed machine needs none of the test extras."""
    if config.option.markexpr == "gpu" and collection_path.match("test_*.py"):
        return not re.search(r"mark\.gpu|EACH_", collection_path.read_text(encoding="utf-8")) or None


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (INTERPRETED or not torch.cuda.is_available()):
        pytest.skip("needs a CUDA GPU")
    if item.get_closest_marker("interpreter") and not INTERPRETED:
        pytest.skip("needs Triton's interpreter: install Triton and set TRITON_INTERPRET=1")


@pytest.fixture(scope="session", autouse=True)
def interpreter_rounds_to_nearest():
    """The interpreter truncates on the way to bf16, and rounds some values wrongly on the way to FP8."""
    if not INTERPRETED:
        yield
        return
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    original = InterpreterBuilder.cast_impl

    def to_fp8(self, source, target, rounding):
        dtype = {tl.float8e4nv: torch.float8_e4m3fn, tl.float8e5: torch.float8_e5m2}[target.scalar]
        return TensorHandle(torch.tensor(source.data).to(dtype).view(torch.uint8).numpy(), target.scalar)

    def cast(self, source, target):
        if source.dtype.scalar == tl.float32 and target.scalar == tl.bfloat16:
            return TensorHandle(torch.tensor(source.data).bfloat16().view(torch.uint16).numpy(), target.scalar)
        return original(self, source, target)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(InterpreterBuilder, "cast_impl", cast)
        patch.setattr(InterpreterBuilder, "create_fp_to_fp", to_fp8)
        yield


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("MINITUNE_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(autouse=True)
def hurried(request, monkeypatch):
    from tests.support.hurry import SWITCH

    if not any(map(request.node.get_closest_marker, ["unhurried", "gpu"])):
        monkeypatch.setenv(SWITCH, "1")


@pytest.fixture(autouse=True)
def quick_garbage_collection():
    """`minitune.train` ends with a collection, which would otherwise walk all of torch and transformers each time."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny random Llama with a chat tokenizer. Tests must not change it."""
    from tests.support.tiny import write_model

    return write_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def smol():
    """SmolLM2's folder in the hub's cache."""
    from minitune.errors import UserError
    from minitune.io.hub import ModelFiles

    try:
        files = ModelFiles("HuggingFaceTB/SmolLM2-135M-Instruct")
        for name in ("model.safetensors", "tokenizer.json", "tokenizer_config.json"):
            files.get(name)
    except UserError as error:
        pytest.skip(f"SmolLM2 cannot be downloaded: {error}")
    return files.folder


@pytest.fixture
def job(tiny, tmp_path):
    from tests.support.jobs import Job

    return Job(tiny, tmp_path)
