import dataclasses
import functools
import threading
from argparse import Namespace
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest
import torch
from omegaconf import DictConfig, OmegaConf
from torch import nn

import stepwell as sw
from stepwell.loggers import save_hparams_to_tags_csv
from tests.hooks.helpers import quiet
from tests.models import Regressor


class Plain(Regressor):
    def __init__(self, width, rate=0.1, *, note=None):
        super().__init__()
        self.save_hyperparameters()


class Choosing(Regressor):
    def __init__(self, a=1, b=2, c=3, choose=None):
        super().__init__()
        choose(self)


class Holding(Regressor):
    def __init__(self, config, other=0):
        super().__init__()
        self.config, self.other = config, other
        self.save_hyperparameters(config)


class Child(Plain):
    def __init__(self, depth, *args, **kwargs):
        super().__init__(*args, **kwargs)


def saved(module, path="saved.ckpt", **arguments):
    trainer = quiet(max_steps=1, limit_val_batches=0)
    trainer.fit(module, **arguments)
    trainer.save_checkpoint(path)
    return path


def test_all_arguments_are_kept_by_key_and_attribute():
    module = Plain(3, note="x")
    assert module.hparams == {"width": 3, "rate": 0.1, "note": "x"}
    assert module.hparams.width == 3
    with pytest.raises(AttributeError, match="Did you mean 'width'"):
        _ = module.hparams.widht


@pytest.mark.parametrize(
    ("choose", "expected"),
    [
        (lambda self: self.save_hyperparameters("a", "c"), {"a": 1, "c": 3}),
        (lambda self: self.save_hyperparameters(ignore="choose"), {"a": 1, "b": 2, "c": 3}),
        (lambda self: self.save_hyperparameters(ignore=["a", "choose"]), {"b": 2, "c": 3}),
        (lambda self: self.save_hyperparameters({"x": 1, "y": 2}, ignore="y"), {"x": 1}),
        (lambda self: self.save_hyperparameters(OmegaConf.create({"x": 1, "y": 2}), ignore="y"), {"x": 1}),
        (lambda self: self.save_hyperparameters("b", Namespace(x=1)), {"x": 1, "b": 2}),
        (lambda self: [self.save_hyperparameters(name) for name in "ab"], {"a": 1, "b": 2}),
        (
            lambda self: [self.save_hyperparameters("a", "b"), self.save_hyperparameters("c", ignore="a")],
            {"b": 2, "c": 3},
        ),
        (
            lambda self: [self.save_hyperparameters(each) for each in (OmegaConf.create({"x": 1}), "a")],
            {"x": 1, "a": 1},
        ),
        (lambda self: None, {}),
    ],
)
def test_arguments_are_chosen_by_name_or_left_out(choose, expected):
    assert Choosing(choose=choose).hparams == expected


@pytest.mark.parametrize(("args", "message"), [(["aa"], "Did you mean 'a'"), ([3], "int"), ([{}, {}], "one dict")])
def test_a_wrong_choice_is_refused(args, message):
    with pytest.raises(sw.MisconfigurationException, match=message):
        Choosing(choose=lambda self: self.save_hyperparameters(*args))


def test_a_call_outside_init_says_that_it_keeps_nothing():
    with pytest.warns(UserWarning, match="outside __init__"):
        Regressor().save_hyperparameters()


def test_a_subclasss_arguments_are_kept_too_and_load_again():
    expected = {"depth": 2, "width": 3, "rate": 0.5, "note": None}
    assert Child.load_from_checkpoint(saved(Child(2, 3, rate=0.5))).hparams == expected


def test_a_module_built_inside_another_keeps_only_its_own():
    class Outer(sw.Module):
        def __init__(self, size):
            super().__init__()
            self.inner = Plain(size * 2)
            self.save_hyperparameters()

    outer = Outer(2)
    assert (outer.hparams, outer.inner.hparams) == ({"size": 2}, {"width": 4, "rate": 0.1, "note": None})


def test_a_dataclass_keeps_its_fields():
    @dataclasses.dataclass
    class Data(sw.DataModule):
        size: int
        names: list = dataclasses.field(default_factory=list)
        derived: int = dataclasses.field(init=False, default=0)

        def __post_init__(self):
            self.save_hyperparameters()

    assert Data(2).hparams == {"size": 2, "names": []}


def test_changes_go_into_checkpoints_and_leave_hparams_initial_alone():
    module = Plain([1])
    module.hparams.rate = 0.5
    module.hparams.width.append(2)
    module.hparams_initial.width.clear()
    assert module.hparams_initial == {"width": [1], "rate": 0.1, "note": None}
    stored = torch.load(saved(module), weights_only=True)["hyper_parameters"]
    assert stored == {"width": [1, 2], "rate": 0.5, "note": None}
    assert sw.Module.CHECKPOINT_HYPER_PARAMS_KEY == "hyper_parameters"


@pytest.mark.parametrize("logged", [False, True])
def test_logger_false_keeps_them_from_the_loggers(logged):
    logger = sw.loggers.CSVLogger(".")
    quiet(logger=logger).fit(Choosing(choose=lambda self: self.save_hyperparameters("a", logger=logged)))
    file = Path(logger.log_dir, "hparams.yaml")
    assert (sw.loggers.load_hparams_from_yaml(file) if file.exists() else {}) == ({"a": 1} if logged else {})


@pytest.mark.parametrize(
    "value",
    [Path("a/b"), Namespace(x=Path("c")), np.float32(0.1), np.arange(3), OmegaConf.create({"x": [1]}), (1, {"k": {2}})],
    ids=lambda value: type(value).__name__,
)
def test_values_are_stored_as_plain_data_and_come_back_as_they_were(value):
    path = saved(Plain(value))
    assert "width" in torch.load(path, weights_only=True)["hyper_parameters"]
    back = Plain.load_from_checkpoint(path).hparams.width
    assert type(back) is type(value) and np.all(back == value)


@pytest.mark.parametrize(
    ("make", "kind"), [(dict, dict), (lambda values: Namespace(**values), Namespace), (OmegaConf.create, DictConfig)]
)
def test_one_argument_that_holds_them_all_comes_back_as_it_was_with_the_overrides_inside(make, kind):
    module = Holding(make({"a": 1, "b": 2}))
    assert (module.hparams.a, module.hparams["b"]) == (1, 2)
    loaded = Holding.load_from_checkpoint(saved(module), b=5, other=7)
    assert isinstance(loaded.config, kind)
    assert (loaded.config, loaded.other) == (make({"a": 1, "b": 5}), 7)
    assert Holding.load_from_checkpoint("saved.ckpt", config={"z": 0}).hparams == {"z": 0}


def test_interpolations_are_alive_in_hparams_and_are_stored_as_their_values():
    whole = OmegaConf.create({"seed": 1, "model": {"seed": "${seed}"}})
    module = Holding(whole.model)
    whole.seed = 4
    assert module.hparams.seed == 4
    assert Holding.load_from_checkpoint(saved(module)).config == {"seed": 4}


@pytest.mark.parametrize("value", [nn.ReLU(), lambda: 0, threading.Lock()], ids=["module", "function", "lock"])
@pytest.mark.parametrize("build", [lambda value: Plain(1, note=value), lambda value: Holding({"note": value})])
def test_what_cant_be_stored_is_left_out_with_one_warning_and_asked_for_by_name(build, value):
    module, trainer = build(value), quiet()
    trainer.fit(module)
    with pytest.warns(UserWarning, match="'note'") as warned:
        trainer.save_checkpoint("saved.ckpt")
        trainer.save_checkpoint("saved.ckpt")
    assert len(warned) == 1
    with pytest.raises(sw.MisconfigurationException, match=r"note=\.\.\."):
        type(module).load_from_checkpoint("saved.ckpt")
    assert type(module).load_from_checkpoint("saved.ckpt", note=value).hparams.note is value


def test_a_required_argument_that_was_never_saved_is_named():
    with pytest.raises(TypeError, match="width") as caught:
        Plain.load_from_checkpoint(saved(Regressor()))
    assert "load_from_checkpoint" in caught.value.__notes__[0]


def test_loading_gives_the_weights_and_takes_overrides():
    module = Plain(3)
    loaded = Plain.load_from_checkpoint(Path(saved(module)), rate=0.7)
    assert torch.equal(loaded.layer.weight, module.layer.weight)
    assert loaded.hparams == {"width": 3, "rate": 0.7, "note": None}


def test_an_override_that_init_doesnt_take_gives_a_warning():
    with pytest.warns(UserWarning, match="Did you mean 'rate'"):
        assert "rat" not in Plain.load_from_checkpoint(saved(Plain(3)), rat=1).hparams


def test_a_checkpoint_loads_from_a_url(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    module = Plain(3)
    saved(module)
    with HTTPServer(("127.0.0.1", 0), functools.partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            loaded = Plain.load_from_checkpoint(f"http://127.0.0.1:{server.server_port}/saved.ckpt")
            with pytest.raises(FileNotFoundError):
                Plain.load_from_checkpoint(f"http://127.0.0.1:{server.server_port}/absent.ckpt")
        finally:
            server.shutdown()
            thread.join()
    assert torch.equal(loaded.layer.weight, module.layer.weight) and loaded.hparams.width == 3


def test_an_hparams_file_is_used_instead_of_the_saved_ones():
    path = saved(Plain(3, note="saved"))
    Path("other.yaml").write_text("width: 8\nrate: 0.5\nunrelated: 1\n")
    save_hparams_to_tags_csv("other.csv", {"width": 8, "rate": 0.5})
    for file in ("other.yaml", Path("other.csv")):
        assert Plain.load_from_checkpoint(path, hparams_file=file, rate=2).hparams == {
            "width": 8,
            "rate": 2,
            "note": None,
        }
    with pytest.raises(sw.MisconfigurationException, match=r"other\.json"):
        Plain.load_from_checkpoint(path, hparams_file="other.json")


def test_map_location_is_asked_where_each_tensor_goes():
    seen = []
    Plain.load_from_checkpoint(saved(Plain(3)), map_location=lambda storage, place: seen.append(place) or storage)
    assert set(seen) == {"cpu"}


@pytest.mark.gpu
def test_map_location_places_the_module():
    assert Plain.load_from_checkpoint(saved(Plain(3)), map_location="cuda").layer.weight.is_cuda


def test_strict_decides_whether_other_weights_are_an_error():
    module = Regressor()
    module.head = nn.Linear(1, 1)
    path = saved(module)
    with pytest.raises(RuntimeError, match=r"head\.weight"):
        Regressor.load_from_checkpoint(path)
    with pytest.warns(UserWarning, match=r"head\.weight"):
        loaded = Regressor.load_from_checkpoint(path, strict=False)
    assert torch.equal(loaded.layer.weight, module.layer.weight)


def test_loading_builds_late_layers_and_calls_on_load_checkpoint_once_before_the_weights():
    class Late(Regressor):
        loads = 0

        def configure_model(self):
            self.head = nn.Linear(1, 1)

        def on_load_checkpoint(self, checkpoint):
            self.loads += 1
            checkpoint["state_dict"]["head.bias"] = torch.tensor([5.0])

    loaded = Late.load_from_checkpoint(saved(Late()))
    assert (loaded.loads, loaded.head.bias.item()) == (1, 5.0)


def test_a_data_module_loads_with_its_hyperparameters_and_state():
    class Data(sw.DataModule):
        def __init__(self, size, fold=0):
            self.save_hyperparameters()

        def state_dict(self):
            return {"seen": 9}

        def load_state_dict(self, state_dict):
            self.seen = state_dict["seen"]

    path = saved(Plain(1), datamodule=Data(4))
    data = Data.load_from_checkpoint(path, fold=1)
    assert (data.hparams, data.seen) == ({"size": 4, "fold": 1}, 9)
    assert "size" not in Plain.load_from_checkpoint(path).hparams
