"""What every built-in plugin and callback promises: it pickles, it restores its state, it can be left out,
and it runs on a bare `Runtime` or says which plugin it needs.
"""

import copy
import importlib
import inspect
import os
import pickle
import pkgutil
import re

import pytest
import torch

import stepwell as sw
from stepwell import callbacks
from stepwell.checkpoints import SaveTrainedOnly
from stepwell.cli.train.run_plugins import KeepConfig, KeepPredictions, KeepRecord
from stepwell.journal import Journal
from stepwell.loggers import CSVLogger
from stepwell.strategies import LossScaling
from tests.models import loader
from tests.strategies.placement import Logged


class Model(Logged):
    def __init__(self, lr=0.1):
        super().__init__()
        self.save_hyperparameters()
        with torch.no_grad():
            self.layer.weight.copy_(torch.linspace(-1, 1, 8).view(2, 4))
            self.layer.bias.zero_()

    def training_epoch_end(self, outputs):
        pass


class Writer(callbacks.BasePredictionWriter):
    def write_on_batch_end(self, *args):
        pass


def ignore(*args):
    pass


def ordinary():
    """All that leaves the arithmetic alone."""
    return {
        "profiler": "simple",
        "detect_anomaly": True,
        "benchmark": False,
        "overfit_batches": 1.0,
        "max_time": "01:00:00:00",
        "callbacks": [
            callbacks.EarlyStopping("val_loss", patience=9),
            callbacks.ModelCheckpoint("saves", monitor="val_loss", save_top_k=2),
            callbacks.LearningRateMonitor(),
            callbacks.LambdaCallback(on_train_end=ignore),
            callbacks.Throughput(),
            Writer(),
        ],
    }


SETUPS = (
    ordinary,
    lambda: {"precision": 16, "plugins": LossScaling(2.0**14, growth_interval=3)},
    lambda: {"precision": 64},
    lambda: {"callbacks": callbacks.GradientAccumulationScheduler({1: 2})},
    lambda: {"callbacks": callbacks.WeightAveraging()},
    lambda: {"callbacks": callbacks.EMAWeightAveraging(decay=0.5)},
    lambda: {"plugins": Journal("run.journal")},
    lambda: {"plugins": [KeepConfig("model: Model"), KeepRecord({}, {}, None), KeepPredictions(None)]},
    lambda: {"plugins": SaveTrainedOnly()},
    lambda: {"heal": True},
    lambda: {"profiler": "advanced"},
    lambda: {"profiler": "pytorch"},
)

#: What can't do its job once another is left out, and so goes with it.
NEEDED_BY = {
    "Checkpoints": {"Recovery", "AutoSave", "ModelCheckpoint"},
    "Logging": {"LearningRateMonitor"},
    "Metrics": {"EarlyStopping", "ModelCheckpoint"},
    "MixedPrecision": {"LossScaling"},
    "LossScaling": {"MixedPrecision"},
}

#: What each asks for on a bare `Runtime`, with what those ask for in turn.
NEEDS = {
    "AutoSave": {"Checkpoints"},
    "EarlyStopping": {"Metrics"},
    "Hooks": {"Checkpoints", "Logging", "Metrics"},  # For the callbacks that it holds.
    "KeepRecord": {"Checkpoints"},
    "LearningRateMonitor": {"Logging"},
    "ModelCheckpoint": {"Checkpoints", "Metrics"},
    "Recovery": {"Checkpoints"},
    "RollBack": {"Checkpoints", "Recovery"},
    "SkipBadSamples": {"Checkpoints", "Recovery"},
    "SplitOnOutOfMemory": {"Checkpoints", "Recovery"},
}


def built_in():
    found = set()
    for entry in pkgutil.walk_packages(sw.__path__, "stepwell."):
        if entry.name.split(".")[1] in ("tuning", "testing"):
            continue  # Theirs are attached to a trainer only while a search or a check lasts.
        if entry.name.split(".")[1] == "launcher":
            continue  # It needs a start of `stepwell run`, under which tests/launcher pickles and resumes it.
        if entry.name.split(".")[1] == "distributed":
            continue  # They need ranks, on which tests/distributed pickles and resumes them.
        if entry.name.split(".")[1] == "lightning":
            continue  # They need Lightning's trainer, with which tests/lightning pickles and resumes them.
        if entry.name.split(".")[1] == "interop":
            continue  # They exist only mixed into Lightning's classes, which tests/interop pickles and resumes.
        if entry.name == "stepwell.trainer.overloads":
            continue  # Only type checkers read it.
        for name, each in inspect.getmembers(importlib.import_module(entry.name), inspect.isclass):
            if each.__module__ == entry.name and hasattr(each, "attach") and not name.startswith("_"):
                found.add(each)
    return sorted(found, key=lambda each: each.__name__)


class Selective(sw.Trainer):
    def __init__(self, setup, without=(), **flags):
        self.without = without
        usual = {"accelerator": "cpu", "max_epochs": 2, "logger": CSVLogger("."), "log_every_n_steps": 1}
        super().__init__(**{**usual, **setup(), **flags})
        self.callbacks = [each for each in self.callbacks if self.wants(each)]

    def wants(self, part):
        return not any(kind.__name__ in self.without for kind in type(part).__mro__)

    def add_plugin(self, plugin):
        if self.wants(plugin):
            super().add_plugin(plugin)


class Unattached(Selective):
    """Only builds the plugins, so that another runtime can have them."""

    def add_plugin(self, plugin):
        self.plugins.append(plugin)


def part_of(trainer, kind):
    parts = [each for each in (*trainer.plugins, *trainer.callbacks) if isinstance(each, kind)]
    return min(parts, key=lambda each: type(each).__mro__.index(kind), default=None)


@pytest.fixture(params=[each for each in built_in() if each is not sw.Callback], ids=lambda each: each.__name__)
def kind(request):
    return request.param


@pytest.fixture
def setup(kind):
    for each in SETUPS:
        if part_of(Selective(each), kind) is not None:
            return each
    return pytest.fail(f"{kind.__name__} is new. Add a setup that has it to SETUPS.")


def assert_same(first, second):
    if isinstance(first, dict):
        assert first.keys() == second.keys()
        for key in first:
            assert_same(first[key], second[key])
    elif isinstance(first, list | tuple):
        for one, other in zip(first, second, strict=True):
            assert_same(one, other)
    else:
        assert torch.equal(first, second) if isinstance(first, torch.Tensor) else first == second


def trained(trainer, **options):
    module = Model()
    trainer.fit(module, **options)
    return module.state_dict()


def state_of(part):
    return part.state_dict() if hasattr(part, "state_dict") else {}


def pickled(value):
    return pickle.loads(pickle.dumps(value))


@pytest.mark.parametrize("clone", [pickled, copy.deepcopy])
@pytest.mark.parametrize("setup", SETUPS, ids=range(len(SETUPS)))
def test_it_pickles_with_its_trainer_before_and_after_a_run(setup, clone):
    trainer = Selective(setup)
    early = clone(trainer)
    assert_same(trained(trainer), trained(early))
    trainer.predict(trainer.module)
    late = clone(trainer)
    for each in ("plugins", "callbacks"):
        for original, twin in zip(getattr(trainer, each), getattr(late, each), strict=True):
            assert twin is not original and type(twin) is type(original)
            assert_same(state_of(twin), state_of(original))
    assert late.validate(late.module, verbose=False) == trainer.validate(trainer.module, verbose=False)


def test_a_new_one_takes_up_its_state_from_a_checkpoint(kind, setup):
    def save(event):
        unbroken.save_checkpoint("middle.ckpt")
        saved.append(copy.deepcopy(state_of(part_of(unbroken, kind))))

    unbroken, resumed = (Selective(setup, resume="strict", logger=CSVLogger(".", version="one")) for _ in range(2))
    saved, loaded = [], []
    unbroken.on("train_batch.completed", save, every=6, order=sw.Order.REPORT + 100, durable=True)
    resumed.on("resumed", lambda event: loaded.append(copy.deepcopy(state_of(part_of(resumed, kind)))))
    assert_same(trained(unbroken), trained(resumed, ckpt_path="middle.ckpt"))
    assert len(saved) == len(loaded) == 1
    if isinstance(part_of(resumed, kind), callbacks.ModelCheckpoint):
        # It also notes the file that it resumed from, so as never to prune it.
        saved[0]["borrowed"] = (os.path.abspath("middle.ckpt"),)
    if kind is callbacks.Timer:  # Its clock runs on.
        in_the_file = sw.load_checkpoint("middle.ckpt")["callbacks"][part_of(resumed, kind).state_key]
        assert loaded[0]["time_elapsed"]["train"] >= in_the_file["time_elapsed"]["train"] > 0
    else:
        assert_same(saved, loaded)


def test_it_can_be_left_out(kind, setup):
    trainer = Selective(setup, without={kind.__name__, *NEEDED_BY.get(kind.__name__, ())})
    assert part_of(trainer, kind) is None
    assert_same(trained(trainer), trained(sw.Runtime(max_epochs=2)))
    assert len(trainer.test(trainer.module, verbose=False)) == 1
    assert_same(trainer.predict(trainer.module), [trainer.module(inputs) for inputs, _ in loader(2)])


def test_it_runs_on_a_bare_runtime_or_names_the_plugin_that_it_needs(kind, setup):
    needs = []
    while True:
        source = Unattached(setup)
        by_name = {type(each).__name__: each for each in source.plugins}
        part = part_of(source, kind)
        try:
            runtime = sw.Runtime(max_epochs=2, plugins=[*(by_name[name] for name in needs), part])
            weights = trained(runtime)
            break
        except sw.MisconfigurationException as error:
            missing = re.search(r"needs the plugin (\w+)", str(error))
            assert missing and missing[1] not in needs, error
            needs.insert(0, missing[1])
    assert set(needs) == NEEDS.get(type(part).__name__, set())
    assert runtime.state.status == "finished" and runtime.machine("train_epoch").total.completed == 2
    if setup is ordinary:
        assert_same(weights, trained(sw.Runtime(max_epochs=2)))
    runtime.test(runtime.module, verbose=False)
    assert len(runtime.predict(runtime.module)) == len(loader(2))
