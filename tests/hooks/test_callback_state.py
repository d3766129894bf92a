from unittest.mock import Mock

import pytest

import stepwell as sw
from stepwell.checkpoints import Checkpoints
from tests.hooks.helpers import quiet
from tests.models import Regressor


class Counter(sw.Callback):
    def __init__(self, step=1):
        self.count, self.step, self.loads = 0, step, 0

    def on_train_batch_end(self, trainer, module):
        self.count += self.step

    def take(self, state):
        self.count, self.loads = state["count"], self.loads + 1


class ByStateDict(Counter):
    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state_dict):
        self.take(state_dict)


class ByReturning(Counter):
    def on_save_checkpoint(self, trainer, pl_module, checkpoint):
        return {"count": self.count}

    def on_load_checkpoint(self, trainer, pl_module, callback_state):
        self.take(callback_state)


class ByReturningUnderAnyName(ByReturning):
    def on_load_checkpoint(self, trainer, pl_module, checkpoint):
        self.take(checkpoint)


class ByShortSignatures(Counter):
    def on_save_checkpoint(self, trainer, pl_module):
        return {"count": self.count}

    def on_load_checkpoint(self, callback_state):
        self.take(callback_state)


class ByChangingTheCheckpoint(Counter):
    def on_save_checkpoint(self, trainer, pl_module, checkpoint):
        checkpoint["count"] = self.count
        return checkpoint

    def on_load_checkpoint(self, trainer, pl_module, checkpoint):
        self.take(checkpoint)


def saved(*callbacks, module=None, datamodule=None, **options):
    trainer = quiet(callbacks=list(callbacks))
    trainer.fit(module or Regressor(), datamodule=datamodule)
    trainer.save_checkpoint("saved.ckpt", **options)
    return "saved.ckpt"


@pytest.mark.parametrize(
    "kind", [ByStateDict, ByReturning, ByReturningUnderAnyName, ByShortSignatures, ByChangingTheCheckpoint]
)
def test_a_callback_goes_on_from_its_state_in_every_form(kind):
    callback = kind()
    quiet(callbacks=callback, max_epochs=2).fit(Regressor(), ckpt_path=saved(kind()))
    assert (callback.count, callback.loads) == (8, 1)


def test_states_are_under_their_keys_and_a_stateless_callback_has_none():
    path = saved(ByStateDict(), ByReturning(2), Counter())
    assert sw.load_checkpoint(path)["callbacks"] == {"ByStateDict": {"count": 4}, "ByReturning": {"count": 8}}


def test_a_callback_with_both_kinds_of_state_gets_each_back():
    class Both(ByStateDict):
        def on_save_checkpoint(self, trainer, pl_module, checkpoint):
            return {"step": self.step}

        def on_load_checkpoint(self, trainer, pl_module, callback_state):
            self.step = callback_state["step"]

    callback = Both(1)
    quiet(callbacks=callback).fit(Regressor(), ckpt_path=saved(Both(5)))
    assert (callback.count, callback.step) == (20, 5)


def test_callbacks_that_share_a_key_keep_their_own_states():
    callbacks = [ByStateDict(), ByStateDict()]
    quiet(callbacks=callbacks).fit(Regressor(), ckpt_path=saved(ByStateDict(1), ByStateDict(10)))
    assert [each.count for each in callbacks] == [4, 40]


def test_a_state_key_made_from_settings_finds_its_state_in_any_order():
    class Keyed(ByStateDict):
        @property
        def state_key(self):
            return self._generate_state_key(step=self.step)

    callbacks = [Keyed(10), Keyed(1)]
    quiet(callbacks=callbacks).fit(Regressor(), ckpt_path=saved(Keyed(1), Keyed(10)))
    assert [each.count for each in callbacks] == [40, 4]


def test_state_for_a_missing_callback_gives_a_warning_that_names_it():
    path = saved(ByStateDict(), ByReturning())
    with pytest.warns(UserWarning, match="state of ByReturning, which"):
        quiet(callbacks=ByStateDict()).fit(Regressor(), ckpt_path=path)


def test_a_hook_for_a_callbacks_own_state_isnt_called_without_one():
    callback = ByReturning()
    quiet(callbacks=callback).fit(Regressor(), ckpt_path=saved())
    assert callback.loads == 0


def test_evaluating_a_checkpoint_leaves_the_callbacks_alone():
    callback = ByStateDict()
    quiet(callbacks=callback).test(Regressor(), ckpt_path=saved(ByStateDict(), ByReturning()))
    assert callback.loads == 0


def test_the_checkpoint_hooks_are_called_once_per_save_and_load():
    callback, module, data = owners = sw.Callback(), Regressor(), sw.DataModule()
    for owner in owners:
        owner.on_save_checkpoint, owner.on_load_checkpoint = Mock(), Mock()
    path = saved(callback, module=module, datamodule=data)
    quiet(callbacks=callback).fit(module, datamodule=data, ckpt_path=path)
    assert [(each.on_save_checkpoint.call_count, each.on_load_checkpoint.call_count) for each in owners] == [(1, 1)] * 3


def test_a_weights_only_checkpoint_has_the_modules_additions_and_no_callback_state():
    module = Regressor()
    module.on_save_checkpoint = lambda checkpoint: checkpoint.update(vocabulary=["a"])
    checkpoint = sw.load_checkpoint(saved(ByStateDict(), module=module, weights_only=True))
    assert checkpoint["vocabulary"] == ["a"] and "callbacks" not in checkpoint


def test_a_callback_that_is_a_plugin_has_its_state_loaded_once():
    checkpoints, callback = Checkpoints(), ByStateDict()
    sw.Runtime(plugins=[ByStateDict(), checkpoints], max_epochs=1).fit(Regressor())
    checkpoints.save("saved.ckpt")
    sw.Runtime(plugins=[callback, Checkpoints()], max_epochs=2).fit(Regressor(), ckpt_path="saved.ckpt")
    assert (callback.count, callback.loads) == (8, 1)
