import json
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import stepwell as sw


@pytest.fixture
def saved(stepwell, project):
    stepwell("fit -c run.yaml --trainer.max_epochs 1")
    os.rename("logs/version_0/checkpoints/last.ckpt", "a.ckpt")
    return torch.load("a.ckpt")


class Runs:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_show_and_verify_tell_whole_from_damaged_torn_and_missing(stepwell, saved):
    found = json.loads(stepwell("checkpoint show a.ckpt --json"))
    assert (found["epoch"], found["global_step"], found["ranks"], found["inexact"]) == (0, 3, 1, None)
    assert (found["model"], found["values"], found["position"][0]) == ("Net", 21, "train started")
    data = Path("a.ckpt").read_bytes()
    Path("cut.ckpt").write_bytes(data[:-100])
    weights = saved["state_dict"]["net.0.weight"].numpy().tobytes()
    Path("flipped.ckpt").write_bytes(data.replace(weights, weights[::-1]))
    torch.save({**saved, "stepwell": {**saved["stepwell"], "torn": "an update failed"}}, "torn.ckpt")
    torch.save({**saved, "state_dict": {"w": torch.tensor(float("nan"))}}, "nan.ckpt")
    torch.save({**saved, "position": 3}, "odd.ckpt")
    verdicts = {"cut": "cut short", "flipped": "checksum", "torn": "torn", "nan": "w holds nan", "odd": "not laid out"}
    for name, verdict in verdicts.items():
        assert verdict in stepwell(f"checkpoint verify {name}.ckpt a.ckpt", status=1).partition(":")[2]
        assert json.loads(stepwell(f"checkpoint show {name}.ckpt --json", status=1))["problems"]
    assert "a.ckpt: whole" in stepwell("checkpoint verify gone.ckpt a.ckpt", status=2)
    assert "is a folder" in stepwell("checkpoint show logs", status=2)


def test_a_folder_of_ranks_is_whole_only_with_every_part(stepwell, saved):
    os.mkdir("auto")
    saved["stepwell"]["parts"] = 2
    torch.save(saved, "auto/1.shared.ckpt")
    assert "rank 1 didn't save its part" in stepwell("checkpoint verify auto", status=1)
    torch.save(saved, "auto/1.rank1.part")
    assert "a file each" in stepwell("checkpoint show auto")


def test_other_peoples_files_run_no_code_and_stay_text(stepwell):
    theirs = {"state_dict": {}, "epoch": 2, "global_step": 7, "optimizer_states": [], "pytorch-lightning_version": "2"}
    torch.save({**theirs, "hyper_parameters": {"\x1b[2Jname": "a\nb", "lr": float("inf")}}, "theirs.ckpt")
    printed = stepwell("checkpoint show theirs.ckpt")
    assert "by Lightning 2" in printed and "not exact" in printed and r"\x1b[2Jname" in printed
    assert "\x1b" not in printed + stepwell("checkpoint show theirs.ckpt --json")
    torch.save({**theirs, "hyper_parameters": Runs()}, "code.ckpt")
    for words in ("show", "verify", "diff theirs.ckpt"):
        assert "never does" in stepwell(f"checkpoint {words} code.ckpt", status=2)
    stepwell("checkpoint export code.ckpt out.safetensors", status=2)
    assert os.listdir() and not {"ran", "out.safetensors"} & set(os.listdir())


def test_diff_names_what_differs_with_the_largest_first(stepwell, saved):
    assert "the same" in stepwell("checkpoint diff a.ckpt a.ckpt")
    torch.save({**saved, "global_step": 4, "hyper_parameters": {"lr": 1}}, "b.ckpt")
    assert "global_step: 3 in A, 4 in B" in stepwell("checkpoint diff a.ckpt b.ckpt", status=1)
    stepwell("checkpoint diff a.ckpt b.ckpt --weights")
    saved["state_dict"]["net.0.bias"][1] += 0.25
    saved["state_dict"]["net.2.weight"][0, :2] -= 2
    torch.save(saved, "b.ckpt")
    assert stepwell("checkpoint diff a.ckpt b.ckpt", status=1).splitlines() == [
        "weights: 2 differ",
        "  net.2.weight: by up to 2, in 2 of 4 values",
        "  net.0.bias: by up to 0.25, in 1 of 4 values",
    ]


def test_export_writes_tied_and_strided_weights_and_overwrites_nothing(stepwell):
    tied = torch.randn(3, 2)
    weights = {"m.in": tied, "m.out": tied, "m.turned": tied.T, "m.row": tied[1], "half": tied.bfloat16()}
    torch.save({"state_dict": {**weights, "m._extra_state": {"a": 1}}}, "a.ckpt")
    assert "Left out m._extra_state" in stepwell("checkpoint export a.ckpt out.safetensors")
    found = load_file("out.safetensors")
    assert found.keys() == weights.keys() and all(torch.equal(found[key], weights[key]) for key in weights)
    assert stepwell("checkpoint verify a.ckpt") == "a.ckpt: whole\n"
    assert "is a folder" in stepwell("checkpoint export a.ckpt new/", status=2)
    for words in ("export a.ckpt", "verify"):
        assert "can't be reached" in stepwell("checkpoint", words, "nosuchstore://a", status=2)
    assert "--force" in stepwell("checkpoint export a.ckpt out.safetensors", status=2)
    stepwell("checkpoint export a.ckpt out.safetensors --force --prefix m")
    assert load_file("out.safetensors").keys() == {"in", "out", "turned", "row"}
    os.symlink("a.ckpt", "link")
    assert "itself" in stepwell("checkpoint export a.ckpt link --force", status=2)
    assert torch.equal(sw.load_checkpoint("a.ckpt")["state_dict"]["m.in"], tied)
