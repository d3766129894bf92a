import pytest
import torch

import stepwell as sw
from stepwell.distributed import DDP, FSDP
from stepwell.strategies import SingleDevice
from tests.models import Regressor


@pytest.fixture
def machine(monkeypatch):
    """Pretends to have some GPUs. Opening one fails the test."""

    def have(gpus, mps=False):
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        monkeypatch.setattr(torch.cuda, "_lazy_init", lambda: pytest.fail("a device was touched"))
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)

    return have


def chosen(**flags):
    trainer = sw.Trainer(logger=False, **flags)
    assert trainer.global_rank == 0 and trainer.is_global_zero
    strategy = trainer.strategy
    return strategy.name, str(strategy.root_device), trainer.num_gpus, trainer.num_processes, trainer.world_size


CPU = ("single", "cpu", 0, 1, 1)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({"accelerator": "cpu"}, CPU),
        ({}, ("ddp", "cuda:0", 2, 2, 2)),
        (dict.fromkeys(["accelerator", "devices", "strategy", "num_nodes", "gpus"]), ("ddp", "cuda:0", 2, 2, 2)),
        ({"devices": 1}, ("single", "cuda:0", 1, 1, 1)),
        ({"strategy": "single_device"}, ("single", "cuda:0", 1, 1, 1)),
        ({"accelerator": "gpu", "devices": [1]}, ("single", "cuda:1", 1, 1, 1)),
        ({"accelerator": "cuda", "devices": "1,"}, ("single", "cuda:1", 1, 1, 1)),
        ({"accelerator": "cuda", "devices": "1"}, ("single", "cuda:0", 1, 1, 1)),
        ({"accelerator": torch.device("cuda", 1)}, ("single", "cuda:1", 1, 1, 1)),
        ({"accelerator": "cuda", "devices": -1, "num_nodes": 3}, ("ddp", "cuda:0", 2, 2, 6)),
        ({"devices": [1, 0], "strategy": "fsdp"}, ("fsdp", "cuda:1", 2, 2, 2)),
        ({"accelerator": "cpu", "devices": 3}, ("ddp", "cpu", 0, 3, 3)),
        ({"accelerator": "cpu", "devices": 2, "strategy": "ddp_spawn"}, ("ddp_spawn", "cpu", 0, 2, 2)),
        ({"accelerator": "cpu", "strategy": "ddp_find_unused_parameters_true"}, ("ddp", "cpu", 0, 1, 1)),
        ({"gpus": 0}, CPU),
        ({"gpus": []}, CPU),
        ({"gpus": 1}, ("single", "cuda:0", 1, 1, 1)),
        ({"gpus": 1, "num_processes": 1}, ("single", "cuda:0", 1, 1, 1)),
        ({"gpus": 1, "auto_select_gpus": True}, ("single", "cuda:0", 1, 1, 1)),
        ({"gpus": [1]}, ("single", "cuda:1", 1, 1, 1)),
        ({"gpus": 2}, ("ddp_spawn", "cuda:0", 2, 2, 2)),
        ({"gpus": "-1"}, ("ddp_spawn", "cuda:0", 2, 2, 2)),
        ({"gpus": 2, "strategy": "ddp"}, ("ddp", "cuda:0", 2, 2, 2)),
        ({"num_processes": 1}, CPU),
        ({"num_processes": 2}, ("ddp_spawn", "cpu", 0, 2, 2)),
        *(({"accelerator": name}, CPU) for name in ("ddp", "ddp_spawn", "dp", "ddp2")),
        ({"accelerator": "ddp", "num_processes": 2}, ("ddp", "cpu", 0, 2, 2)),
        ({"accelerator": "ddp", "num_nodes": 2}, ("ddp", "cpu", 0, 1, 2)),
        ({"accelerator": "ddp", "gpus": 1}, ("ddp", "cuda:0", 1, 1, 1)),
        ({"accelerator": "dp", "gpus": 1}, ("ddp", "cuda:0", 1, 1, 1)),
        ({"accelerator": "ddp_spawn", "gpus": 2}, ("ddp_spawn", "cuda:0", 2, 2, 2)),
        ({"accelerator": "ddp_cpu", "num_processes": 2, "gpus": 1}, ("ddp_spawn", "cpu", 0, 2, 2)),
        ({"accelerator": "ddp_cpu"}, ("ddp_spawn", "cpu", 0, 1, 1)),
    ],
)
def test_the_choice_on_a_machine_with_two_gpus(machine, flags, expected):
    machine(2)
    assert chosen(**flags) == expected


@pytest.mark.parametrize("name", ["dp", "ddp2"])
def test_splitting_strategies_run_as_ddp_with_a_warning(machine, name):
    machine(2)
    with pytest.warns(UserWarning, match="each device gets a whole batch"):
        assert chosen(accelerator=name, gpus=2) == ("ddp", "cuda:0", 2, 2, 2)


def test_auto_takes_mps_before_the_cpu(machine):
    machine(0, mps=True)
    assert chosen() == chosen(accelerator="gpu") == ("single", "mps:0", 0, 1, 1)
    with pytest.raises(sw.MisconfigurationException, match="float64"):
        chosen(precision=64)
    machine(0)
    assert chosen() == CPU


@pytest.mark.parametrize(
    ("gpus", "flags", "message"),
    [
        (0, {"gpus": 1}, "gpus=1 asks for more cuda devices than this machine's 0"),
        (0, {"gpus": -1}, "gpus=-1 asks for more"),
        (0, {"accelerator": "gpu"}, "no such device"),
        (0, {"accelerator": "mps"}, "no such device"),
        (2, {"gpus": 3, "auto_select_gpus": True}, "gpus=3 asks for more"),
        (2, {"gpus": [0, 2]}, r"gpus=\[0, 2\] asks for more"),
        (2, {"devices": [0, 0]}, "different indices"),
        (2, {"devices": 0}, "devices=0"),
        (2, {"devices": True}, "devices=True"),
        (2, {"devices": 1.0}, "devices=1.0"),
        (2, {"devices": "both"}, "devices='both'"),
        (2, {"accelerator": "cuda:1", "devices": 2}, "names one device"),
        (2, {"gpus": 1, "accelerator": "cpu"}, "contradicts"),
        (2, {"gpus": 1, "devices": 2}, "contradicts"),
        (2, {"gpus": 0, "accelerator": "gpu"}, "contradicts"),
        (2, {"gpus": 1, "num_processes": 2}, "counts CPU processes"),
        (2, {"accelerator": "ddp", "strategy": "fsdp"}, "names a strategy"),
        (2, {"strategy": "single", "devices": 2}, "runs one process"),
        (2, {"strategy": SingleDevice("cpu"), "accelerator": "gpu"}, "contradicts"),
        (0, {"plugins": SingleDevice("cpu")}, "strategy="),
        (0, {"devices": [0]}, "number of processes"),
        (0, {"accelerator": "tpu"}, "accelerator='tpu' isn't supported"),
        (0, {"strategy": "deepspeed_stage_2"}, "strategy='deepspeed_stage_2' isn't supported"),
        (0, {"strategy": "ddp_spwan"}, "Did you mean 'ddp_spawn'"),
        (0, {"num_nodes": 0}, "num_nodes=0"),
        (0, {"num_processes": 0}, "num_processes=0"),
    ],
)
def test_an_impossible_choice_is_refused(machine, gpus, flags, message):
    machine(gpus)
    with pytest.raises(sw.MisconfigurationException, match=message):
        sw.Trainer(**flags)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("ddp", ("ddp", "popen", None)),
        ("ddp_find_unused_parameters_true", ("ddp", "popen", True)),
        ("ddp_spawn_find_unused_parameters_false", ("ddp_spawn", "spawn", False)),
        ("ddp_fork", ("ddp_spawn", "fork", None)),
        ("ddp_notebook_find_unused_parameters_true", ("ddp_spawn", "fork", True)),
    ],
)
def test_a_name_spells_out_the_options_of_ddp(name, expected):
    strategy = sw.Trainer(accelerator="cpu", devices=2, strategy=name).strategy
    assert (strategy.name, strategy.start_method, strategy.find_unused_parameters) == expected


def test_a_strategy_object_takes_its_devices_from_the_trainer(machine):
    machine(2)
    assert chosen(strategy=DDP(find_unused_parameters=True)) == ("ddp", "cuda:0", 2, 2, 2)
    assert chosen(strategy=DDP(start_method="spawn"), accelerator="cpu", devices=3) == ("ddp_spawn", "cpu", 0, 3, 3)
    assert chosen(strategy=FSDP(), devices=[1], num_nodes=4) == ("fsdp", "cuda:1", 1, 1, 4)
    with pytest.raises(sw.MisconfigurationException, match="start_method='thread'"):
        DDP(start_method="thread")


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn", SingleDevice("cpu"), DDP()])
def test_any_strategy_of_one_process_trains(strategy):
    trainer = sw.Trainer(accelerator="cpu", strategy=strategy, max_steps=2, barebones=True)
    trainer.fit(Regressor())
    assert trainer.global_step == 2
