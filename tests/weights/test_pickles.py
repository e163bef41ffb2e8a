from unittest.mock import patch

import pytest
import torch

from minitune.io.hub import ModelFiles
from minitune.weights.shards import Shards


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_pickle_is_not_opened_anew_for_each_tensor(tmp_path, is_zip):
    tensors = {f"w{i}": torch.full((2,), i) for i in range(20)}
    (tmp_path / "config.json").write_text("{}")
    torch.save(tensors, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=is_zip)
    with patch("torch.load", wraps=torch.load) as load:
        shards = Shards(ModelFiles(str(tmp_path)))
        assert all(torch.equal(shards.read(name), tensor) for name, tensor in tensors.items())
    assert load.call_count == 1
