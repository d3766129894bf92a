"""The recipes in a checkpoint of `LightningCLI` become objects, and an untrusted one can't choose what runs."""

import dataclasses
import enum
import sys
from collections.abc import Callable
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.cli import LightningCLI, OptimizerCallable
from torch import nn

import stepwell as sw


class Pooling(enum.Enum):
    MEAN = 1
    MAX = 2


@dataclasses.dataclass
class Sizes:
    width: int = 1


class Block(nn.Module):
    def __init__(self, inner: nn.Module):
        super().__init__()
        self.inner = inner


class Arguments:
    def __init__(
        self,
        layers: list[nn.Module],
        optimizer: OptimizerCallable,
        norm: type[nn.Module],
        activation: Callable,
        pooling: Pooling,
        sizes: Sizes,
        folder: Path,
        shape: tuple[int, int],
        head: nn.Module | None = None,
        name: str | nn.Module = "torch.nn.Tanh",
    ):
        super().__init__()
        self.layers, self.given = nn.Sequential(*layers), (norm, activation, pooling, sizes, folder, shape, head)
        self.optimizer, self.name = optimizer, name
        if isinstance(self, pl.LightningModule):
            self.save_hyperparameters()


class Theirs(Arguments, pl.LightningModule):
    pass


class Ours(Arguments, sw.Module):
    pass


@pytest.mark.filterwarnings("ignore")
def test_a_real_checkpoint_gives_the_objects_that_the_cli_built(tmp_path):
    linear = {"class_path": "torch.nn.Linear", "init_args": {"in_features": 2, "out_features": 3}}
    model = {
        "layers": [{"class_path": f"{__name__}.Block", "init_args": {"inner": linear}}, "torch.nn.Tanh"],
        "optimizer": {"class_path": "torch.optim.SGD", "init_args": {"lr": 0.25}},
        "norm": "torch.nn.LayerNorm",
        "activation": "torch.nn.functional.relu",
        "pooling": "MAX",
        "sizes": {"width": 7},
        "folder": "data",
        "shape": [2, 3],
        "name": "plain",
    }
    flags = {"logger": False, "accelerator": "cpu"}
    cli = LightningCLI(Theirs, run=False, args={"model": model, "trainer": flags}, seed_everything_default=False)
    cli.trainer.strategy.connect(cli.model)
    cli.trainer.save_checkpoint(tmp_path / "a.ckpt")
    ours = Ours.load_from_checkpoint(tmp_path / "a.ckpt")
    assert (ours.given, ours.name, repr(ours.layers)) == (cli.model.given, "plain", repr(cli.model.layers))
    assert torch.equal(ours.layers[0].inner.weight, cli.model.layers[0].inner.weight)
    assert ours.optimizer(ours.parameters()).defaults["lr"] == 0.25


class Small(sw.Module):
    def __init__(self, layer: nn.Module = None, anything=None, settings: dict | None = None, **others):
        super().__init__()
        self.given = {"layer": layer, "anything": anything, "settings": settings, **others}


class Smaller(Small):
    pass


@pytest.fixture
def saved(tmp_path, monkeypatch):
    (tmp_path / "elsewhere.py").write_text("import torch\nclass Layer(torch.nn.Module): pass\n")
    monkeypatch.syspath_prepend(tmp_path)

    def save(**values):
        values["_instantiator"] = "lightning.pytorch.cli.instantiate_module"
        torch.save({"state_dict": {}, "hyper_parameters": values}, tmp_path / "a.ckpt")
        return tmp_path / "a.ckpt"

    yield save
    sys.modules.pop("elsewhere", None)


def test_another_packages_class_needs_the_users_word(saved):
    path = saved(layer={"class_path": "elsewhere.Layer"})
    with pytest.raises(sw.MisconfigurationException, match=r"hasn't imported.*layer=\.\.\..*weights_only=False"):
        Small.load_from_checkpoint(path)
    assert Small.load_from_checkpoint(path, layer=None).given["layer"] is None
    assert "elsewhere" not in sys.modules
    kind = type(Small.load_from_checkpoint(path, weights_only=False).given["layer"])
    assert kind is sys.modules["elsewhere"].Layer
    with pytest.raises(sw.MisconfigurationException, match="from neither"):
        Small.load_from_checkpoint(path)
    with torch.serialization.safe_globals([kind]):
        assert type(Small.load_from_checkpoint(path).given["layer"]) is kind


@pytest.mark.parametrize(("name", "reason"), [("layer", "doesn't fit"), ("anything", "no annotation")])
def test_a_call_that_no_annotation_asks_for_is_not_made(saved, tmp_path, name, reason):
    recipe = {"class_path": "io.FileIO", "init_args": {"file": str(tmp_path / "made"), "mode": "w"}}
    with pytest.raises(sw.MisconfigurationException, match=reason):
        Small.load_from_checkpoint(saved(**{name: recipe}))
    assert not (tmp_path / "made").exists()


def test_a_dict_stays_one_and_the_clis_own_keys_only_choose_the_subclass(saved):
    recipe = {"class_path": "torch.optim.SGD", "init_args": {"lr": 0.1}}
    module = Small.load_from_checkpoint(saved(settings=recipe, _class_path=f"{__name__}.Smaller"))
    assert type(module) is Smaller and module.given == {"layer": None, "anything": None, "settings": recipe}
