"""Large tensors are copied for a background save in a way of their own."""

import torch

import stepwell as sw
from stepwell.checkpoints.format import files


def test_large_tensors_are_saved_as_they_were_when_copied(tmp_path):
    weight = torch.randn(1100, 1001)
    live = {
        "weight": weight,
        "tied": weight.detach(),
        "transposed": weight.T,
        "rows": weight[1:],
        "bfloat16": torch.randn(2_100_001).bfloat16(),
        "bool": torch.rand(4_200_001) > 0.5,
    }
    expected = {name: tensor.clone() for name, tensor in live.items()}
    encoded = files.encode({"state_dict": live}, copy=True)
    for tensor in live.values():
        tensor.zero_()
    files.write(encoded, str(tmp_path / "large.ckpt"))

    loaded = sw.load_checkpoint(tmp_path / "large.ckpt")["state_dict"]
    for name, tensor in expected.items():
        assert torch.equal(loaded[name], tensor), name
        assert (loaded[name].dtype, loaded[name].stride()) == (tensor.dtype, tensor.stride())
    assert loaded["tied"].data_ptr() == loaded["weight"].data_ptr()
