import gc
import math
import weakref

import numpy as np
import pytest
import torch

import stepwell as sw
from tests.metrics.scripted import Scripted, floats, quiet_trainer
from tests.models import Regressor, loader

UNEVEN = torch.utils.data.DataLoader(
    [(torch.ones(size, 4), torch.ones(size, 2)) for size in (3, 3, 1)], batch_size=None
)


def test_training_logs_steps_and_validation_logs_epochs():
    trainer = quiet_trainer()
    trainer.fit(Scripted(train=lambda m, b, i: m.log("t", i), val=lambda m, b, i: m.log("v", i)))
    assert floats(trainer.callback_metrics) == {"t": 3, "v": 0.5}
    assert all(isinstance(value, torch.Tensor) for value in trainer.callback_metrics.values())


def test_step_and_epoch_together_get_suffixes_and_each_audience_gets_its_own():
    def step(module, batch, index):
        module.log("a", index, on_epoch=True, prog_bar=True)
        module.log_dict({"b": 1, "c": 2}, logger=False)

    trainer = quiet_trainer()
    trainer.fit(Scripted(train=step))
    assert floats(trainer.callback_metrics) == {"a": 1.5, "a_step": 3, "a_epoch": 1.5, "b": 1, "c": 2}
    assert floats(trainer.logged_metrics) == trainer.progress_bar_metrics == {"a_step": 3, "a_epoch": 1.5}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, (3 * 2 + 3 * 9 + 4) / 7),
        ({"batch_size": 5}, 5),
        ({"batch_size": torch.tensor(5)}, 5),
        ({"reduce_fx": "sum"}, 15),
        ({"reduce_fx": torch.max}, 9),
        ({"reduce_fx": "MIN"}, 2),
    ],
)
def test_epoch_values_are_reduced_and_means_weighted(options, expected):
    module = Scripted(val=lambda m, b, i: m.log("v", [2, 9, 4][i], **options))
    assert quiet_trainer().validate(module, UNEVEN, verbose=False) == [{"v": pytest.approx(expected)}]


def test_an_empty_batch_has_no_weight_and_nan_survives_a_maximum():
    def step(module, batch, index):
        module.log("mean", [math.nan, 2][index], batch_size=index)
        module.log("max", [math.nan, 2][index], reduce_fx="max")

    (result,) = quiet_trainer().validate(Scripted(val=step), verbose=False)
    assert result["mean"] == 2 and math.isnan(result["max"])


def test_a_batch_of_unclear_size_is_warned_of():
    class Unclear(Regressor):
        def validation_step(self, batch, batch_idx):
            self.log("v", 1)

    batches = torch.utils.data.DataLoader([{"a": torch.ones(2), "b": torch.ones(5)}] * 3, batch_size=None)
    with pytest.warns(UserWarning, match=r"\[2, 5\].*batch_size=n") as caught:
        quiet_trainer().validate(Unclear(), batches, verbose=False)
    assert len(caught) == 1


def test_each_loader_gets_a_dict_of_its_own():
    def step(module, batch, index):
        module.log("x", module.loader)
        module.log("all", module.loader, add_dataloader_idx=False)

    module = Scripted(test=step, on_test_epoch_end=lambda m: m.log("end", 7))
    assert quiet_trainer().test(module, [loader(1), loader(3)], verbose=False) == [
        {"x/dataloader_idx_0": 0, "all": 0.75, "end": 7},
        {"x/dataloader_idx_1": 1, "all": 0.75, "end": 7},
    ]


def test_values_are_current_in_every_hook_and_each_epoch_starts_afresh():
    seen = []
    module = Scripted(
        train=lambda m, b, i: m.log("t", i + 10 * m.current_epoch, on_epoch=True),
        on_train_batch_end=lambda m: seen.append(floats(m.trainer.callback_metrics)),
        on_train_epoch_end=lambda m: seen.append(floats(m.trainer.callback_metrics)),
    )
    quiet_trainer(max_epochs=2, limit_train_batches=2).fit(module)
    expected = [(0, 0, 0), (1, 1, 0.5), (0.5, 1, 0.5), (10, 10, 10), (11, 11, 10.5), (10.5, 11, 10.5)]
    assert [(each["t"], each["t_step"], each["t_epoch"]) for each in seen] == expected


def test_the_sanity_check_leaves_no_values():
    seen = []
    module = Scripted(
        val=lambda m, b, i: m.log("v", 100 if m.trainer.sanity_checking else 1, prog_bar=True),
        on_train_start=lambda m: seen.append({**m.trainer.callback_metrics, **m.trainer.progress_bar_metrics}),
    )
    trainer = quiet_trainer(num_sanity_val_steps=2)
    trainer.fit(module)
    assert seen == [{}] and floats(trainer.callback_metrics) == {"v": 1}


def test_an_assigned_value_is_kept_and_the_metrics_can_be_saved():
    trainer = quiet_trainer()
    trainer.fit(Scripted(on_train_epoch_end=lambda m: m.trainer.callback_metrics.update(score=torch.tensor(2.0))))
    torch.save(trainer.callback_metrics, "metrics.pt")
    assert torch.load("metrics.pt", weights_only=True) == {"score": 2}


def test_a_plateau_scheduler_is_given_its_monitor():
    class Plateau(Scripted):
        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), lr=1e-3)
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, factor=0.5)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "v"}}

    trainer = quiet_trainer(max_epochs=4)
    trainer.fit(Plateau(val=lambda m, b, i: m.log("v", [3, 4, 2, 2][m.current_epoch])))
    assert trainer.optimizers[0].param_groups[0]["lr"] == 1e-3 / 4


@pytest.mark.parametrize("value", [2, 2.0, np.float32(2), np.array([2]), torch.tensor([[2]]), torch.tensor(2.0).half()])
def test_any_single_number_will_do(value):
    assert quiet_trainer().validate(Scripted(val=lambda m, b, i: m.log("v", value)), verbose=False) == [{"v": 2.0}]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda m: m.log("x", torch.ones(2)), ValueError, r"'x'.*shape \(2,\).*mean"),
        (lambda m: m.log("x", "high"), ValueError, "'high'"),
        (lambda m: m.log("x", None), ValueError, "None"),
        (lambda m: m.log("x", {"a": 1}), ValueError, "log_dict"),
        (lambda m: m.log(["x"], 1), sw.MisconfigurationException, "can't name"),
        (lambda m: m.log_dict([1]), sw.MisconfigurationException, "list"),
        (lambda m: m.log("x", 1, reduce_fx="median"), sw.MisconfigurationException, "median"),
        (lambda m: m.log("x", 1, batch_size=-1), sw.MisconfigurationException, "batch_size=-1"),
        (lambda m: m.log("x", 1, enable_graph=True), sw.MisconfigurationException, "enable_graph"),
        (lambda m: m.log("x", 1, on_step=False, on_epoch=False), sw.MisconfigurationException, "nothing"),
        (lambda m: (m.log("x", 1), m.log("x", 1, reduce_fx="sum")), sw.MisconfigurationException, "two names"),
    ],
)
def test_bad_calls_are_explained(call, error, message):
    with pytest.raises(error, match=message):
        quiet_trainer().validate(Scripted(val=lambda m, b, i: call(m)))


@pytest.mark.parametrize(
    ("hook", "options", "run", "message"),
    [
        ("setup", {}, "fit", "during setup"),
        ("on_predict_batch_end", {}, "predict", "during predict"),
        ("on_train_epoch_end", {"on_step": True}, "fit", "outside a batch"),
    ],
)
def test_logging_where_it_cannot_work_is_refused(hook, options, run, message):
    with pytest.raises(sw.MisconfigurationException, match=message):
        getattr(quiet_trainer(), run)(Scripted(**{hook: lambda m: m.log("x", 1, **options)}))


def test_logging_outside_a_run_only_warns():
    with pytest.warns(UserWarning, match="outside a run"):
        Regressor().log("x", 1)


def test_a_compiled_step_logs_without_being_compiled_again():
    graphs = []

    class Compiled(Regressor):
        def training_step(self, batch, batch_idx):
            loss = self.loss(batch)
            self.log("a", loss, on_epoch=True)
            self.log_dict({"b": loss * 2})
            return loss

    def backend(graph, inputs):
        graphs.append(trainer.global_step)
        return graph

    results = []
    for compiled in (False, True):
        torch.manual_seed(0)
        module, trainer = Compiled(), quiet_trainer(max_epochs=3)
        if compiled:
            module.training_step = torch.compile(module.training_step, backend=backend)
        with torch._dynamo.config.patch(error_on_recompile=True):
            trainer.fit(module)
        results.append(floats(trainer.callback_metrics))
    assert results[0] == results[1] and set(graphs) == {0}


def test_no_batch_output_or_graph_outlives_its_step():
    alive, checks = [], []

    class Marker(torch.autograd.Function):
        @staticmethod
        def forward(context, tensor):
            context.witness = torch.zeros(1)
            alive.append(weakref.ref(context.witness))
            return tensor.clone()

        @staticmethod
        def backward(context, gradient):
            return gradient

    class Batches:
        def __len__(self):
            return 3

        def __iter__(self):
            return ((torch.ones(2, 4), torch.ones(2, 2)) for _ in range(3))

    class Watched(Regressor):
        def training_step(self, batch, batch_idx):
            checks.append([each() for each in alive if each() is not None])
            loss, extra = Marker.apply(self.loss(batch)), torch.ones(3)
            alive.extend(map(weakref.ref, (*batch, loss, extra)))
            self.log("train" if self.training else "val", loss, on_step=True, on_epoch=True, prog_bar=True)
            return {"loss": loss, "extra": extra}

        validation_step = training_step

    gc.disable()
    try:
        trainer = sw.Trainer(max_epochs=2, log_every_n_steps=2, logger=sw.loggers.CSVLogger("."))
        trainer.fit(Watched(), Batches(), Batches())
        checks.append([each() for each in alive if each() is not None])
    finally:
        gc.enable()
    assert checks == [[]] * 15
