"""What is read from a GPU's driver, and what is asked of it. The driver's answers are made up here."""

import gc
from collections import Counter
from datetime import timedelta
from types import SimpleNamespace
from unittest.mock import Mock, create_autospec

import pytest
import torch
import torch.distributed as dist

from minitune import UserError, hardware
from minitune.allocator import ALLOCATOR_VARIABLES, tune_for_cuda
from minitune.checks.choose import check_device, choose_dtype
from minitune.checks.fast_paths import choose_backend
from minitune.config.reader import read_config
from minitune.device import PINNED_BYTES
from minitune.distributed import group, launch, pinning, sharding
from minitune.distributed.ranks import is_sharded, local_shard
from minitune.hardware import CONTEXT_BYTES, detect, weakest
from minitune.ops import offload
from minitune.ops.backend import FLASH, GROUPED, KERNELS
from minitune.training.objective import Root
from tests.support import ON_CPU
from tests.support.tiny import load_model

GIB = 2**30


def settings(*overrides):
    return read_config(None, ["model.name=m", "data.train=t", "output=o", *overrides])


@pytest.fixture
def card(monkeypatch):
    """`detect()`, on a 24 GiB GPU of which other programs hold `taken`, and this one `live` and `cached`."""

    def detect_card(capability=(8, 9), arch=None, taken=0, live=0, cached=0, is_integrated=False):
        major, minor = capability
        properties = SimpleNamespace(
            name="card", major=major, minor=minor, total_memory=24 * GIB, is_integrated=is_integrated
        )
        properties.gcnArchName = f"{arch}:sramecc+:xnack-"
        answers = {
            "is_available": True,
            "current_device": 0,
            "get_device_properties": properties,
            "mem_get_info": (24 * GIB - CONTEXT_BYTES - taken - live - cached, 24 * GIB),
            "memory_allocated": live,
            "memory_reserved": live + cached,
        }
        with monkeypatch.context() as patch:
            for name, answer in answers.items():
                patch.setattr(torch.cuda, name, Mock(return_value=answer))
            patch.setattr(torch.version, "hip", "7.2" if arch else None)
            patch.setattr(hardware, "_triton_problem", lambda: None)
            return detect()

    return detect_card


@pytest.mark.parametrize(
    ("arch", "numbered_as", "dtype", "has_fp8"),
    [
        ("gfx906", (9, 0), torch.float16, False),
        ("gfx90a", (9, 0), torch.bfloat16, False),
        ("gfx942", (9, 4), torch.bfloat16, False),
        ("gfx950", (9, 5), torch.bfloat16, True),
        ("gfx1030", (10, 3), torch.float16, False),
        ("gfx1100", (11, 0), torch.bfloat16, False),
        ("gfx1201", (12, 0), torch.bfloat16, True),
    ],
)
def test_an_amd_gpu_does_not_pass_for_the_nvidia_gpu_with_its_number(card, arch, numbered_as, dtype, has_fp8):
    assert {FLASH, "fp8"} <= choose_backend("auto", card(numbered_as), torch.bfloat16, 128).fast
    amd = card(numbered_as, arch)
    assert choose_dtype("auto", amd, "auto") == dtype
    fast = choose_backend("auto", amd, torch.bfloat16, 128).fast
    assert fast == set(KERNELS) - (set() if has_fp8 else {"fp8"}) - (set() if amd.bf16 else {GROUPED, "delta_rule"})
    if has_fp8:
        check_device(settings("model.fp8=true"), amd)
    else:
        with pytest.raises(UserError, match=r"AMD GPU with FP8 units.*Set model.fp8=false"):
            check_device(settings("model.fp8=true"), amd)


def test_a_run_counts_on_what_is_free_and_on_its_own_cache(card):
    assert card().memory == 24 * GIB
    assert card(taken=5 * GIB).memory == 19 * GIB
    assert card(cached=20 * GIB).memory == 24 * GIB  # an earlier run in this process
    assert card(taken=5 * GIB, live=2 * GIB, cached=10 * GIB).memory == 17 * GIB
    assert card(taken=5 * GIB, is_integrated=True).memory == 24 * GIB


def test_a_busy_gpu_is_mentioned_unless_the_memory_is_set(card, capsys):
    check_device(settings(), card())
    check_device(settings("train.memory=10GiB"), card(taken=5 * GIB))
    assert capsys.readouterr().err == ""
    check_device(settings(), card(taken=5 * GIB))
    assert "5.0 GiB of the card is in use already" in capsys.readouterr().err


def test_ranks_plan_for_the_oldest_gpu_and_the_busiest(card):
    found = weakest([card((9, 0), taken=5 * GIB), card((7, 5)), card((8, 9), taken=GIB)])
    assert (found.capability, found.bf16, found.memory, found.in_use) == ((7, 5), False, 19 * GIB, 5 * GIB)


def test_this_process_gives_up_its_cache_before_it_starts_ranks(monkeypatch):
    calls = Mock()
    monkeypatch.setattr(torch.cuda, "empty_cache", calls.empty_cache)
    monkeypatch.setattr(launch, "start_ranks", calls.start_ranks)
    launch.on_every_rank(settings("train.devices=2", "train.device=cpu").train, print)
    assert [name for name, *_ in calls.mock_calls] == ["empty_cache", "start_ranks"]


@pytest.fixture
def allocator(monkeypatch):
    """The options that are given to PyTorch's allocator, on Linux with an NVIDIA GPU."""
    assert hasattr(torch._C, "_accelerator_setAllocatorSettings")
    options = []
    monkeypatch.setattr(torch._C, "_accelerator_setAllocatorSettings", options.append)
    monkeypatch.setattr(torch._C, "_accelerator_getAllocatorSettings", lambda: ",".join(options), raising=False)
    monkeypatch.setattr(torch, "empty", Mock())
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr("sys.platform", "linux")
    monkeypatch.setattr("platform.release", lambda: "6.8.0")
    for name in ALLOCATOR_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    return options


def test_expandable_segments_are_turned_on_once(allocator):
    tune_for_cuda()
    tune_for_cuda()
    assert allocator == ["expandable_segments:True"]


@pytest.mark.parametrize("variable", ["PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF"])
def test_the_users_options_for_the_allocator_are_left_alone(allocator, variable, monkeypatch):
    monkeypatch.setenv(variable, "max_split_size_mb:128")
    tune_for_cuda()
    assert allocator == []


def test_a_gpu_that_cannot_map_memory_goes_without_expandable_segments(allocator):
    torch.empty.side_effect = RuntimeError("CUDA driver error: operation not supported")
    tune_for_cuda()
    assert allocator[-1] == "expandable_segments:False"


def test_nccl_is_told_its_gpu_and_outwaits_a_long_save(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "set_device", Mock())
    monkeypatch.setattr(dist, "init_process_group", create_autospec(dist.init_process_group))
    monkeypatch.setattr(dist, "new_group", Mock())
    group.join("cuda", dist.HashStore(), rank=6, size=8, local_rank=2)
    (backend,), options = dist.init_process_group.call_args
    assert (backend, options["device_id"]) == ("nccl", torch.device("cuda", 2))
    assert options["timeout"] > timedelta(seconds=70e9 * 12 / 50e6)  # a 70B model and its AdamW, at 50 MB/s


def test_fsdps_collectives_have_that_timeout_too():
    with group.mesh_of(ON_CPU, shard=True) as mesh:
        assert mesh.get_group()._get_backend(ON_CPU.device).options._timeout == group.COLLECTIVE_TIMEOUT


class Driver:
    """CUDA's runtime, as far as pinning goes. It pins no more than `limit` bytes."""

    def __init__(self):
        self.pinned = {}  # bytes, by address
        self.limit = float("inf")

    def cudaHostRegister(self, address, size, flags):
        assert address not in self.pinned
        if sum(self.pinned.values()) + size > self.limit:
            return 2  # cudaErrorMemoryAllocation
        self.pinned[address] = size
        return 0

    def cudaHostUnregister(self, address):
        del self.pinned[address]


@pytest.fixture
def driver(monkeypatch):
    driver = Driver()
    monkeypatch.setattr(torch.cuda, "cudart", lambda: driver)
    monkeypatch.setattr(pinning, "SMALLEST", 1)
    monkeypatch.setattr(pinning, "_clear_last_error", Mock())
    return driver


def test_a_tensor_is_pinned_where_it_lies_until_it_is_freed(driver):
    tensor = torch.zeros(1025)
    pinning.pin_in_place([tensor[:5], tensor[5:]])
    gc.collect()
    assert driver.pinned == {tensor.data_ptr(): 4100}
    del tensor
    assert driver.pinned == {}


def test_what_cannot_be_pinned_is_used_as_it_is(driver, capsys):
    driver.limit = 100
    tensors = [torch.zeros(20) for _ in range(3)]
    pinning.pin_in_place(tensors)
    assert driver.pinned == {tensors[0].data_ptr(): 80}
    assert capsys.readouterr().err.count("same results, less speed") == 1
    pinning._clear_last_error.assert_called_once()


@pytest.mark.parametrize("method", ["qlora", "full"])
def test_offloaded_shards_are_in_ram_once_and_fsdp_reads_the_pinned_bytes(method, driver, tiny):
    model = load_model(tiny, method=method)
    with group.mesh_of(ON_CPU, shard=True) as mesh:
        sharder = sharding.Sharder(Root(model), model, mesh, torch.device("cuda"), offload=True)
        for name, _ in list(model.linears().items()):
            sharder.on_loaded(f"{name}.weight")
        loaded_at = {local_shard(shard).data_ptr() for shard in sharder.shards.values()}
        sharder.finish()

    shards = [local_shard(parameter) for parameter in model.parameters() if is_sharded(parameter)]
    assert driver.pinned == {shard.data_ptr(): shard.nbytes for shard in shards}
    assert len(loaded_at) == 14 and loaded_at <= driver.pinned.keys()  # nothing was copied
    for block in model.blocks:
        for parameter in block._get_fsdp_state()._fsdp_param_group.fsdp_params:
            assert not parameter.pin_memory  # with which it would copy each shard, and each gradient
            assert parameter._sharded_param_data.data_ptr() in driver.pinned


def test_offloaded_activations_take_blocks_of_one_size_and_come_back_whole():
    """PyTorch rounds a pinned block up to a power of two, and reuses it only for another of that size."""
    assert PINNED_BYTES.bit_count() == 1
    inputs = [torch.randn(rows, 1024, requires_grad=True) for rows in (4097, 3, 8192)]
    stack = offload.HostStack(ON_CPU.device)
    outputs = []
    for x in inputs:
        with stack.parking(x):
            outputs.append(x.square().sum())
    blocks = Counter(page.untyped_storage().nbytes() for parked in stack.on_host for page in parked.pages)
    assert blocks == {PINNED_BYTES: 2 + 1 + 2}
    sum(outputs).backward()
    assert all(torch.equal(x.grad, 2 * x) for x in inputs)
