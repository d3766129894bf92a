import pytest

from stepwell.callbacks import ModelCheckpoint
from tests.models import Regressor, quiet_trainer


def test_auto_warns_before_training_if_nothing_will_be_saved():
    weights = {"auto_save": False, "callbacks": ModelCheckpoint(save_weights_only=True)}
    for flags in ({"enable_checkpointing": False}, weights):
        trainer = quiet_trainer(**flags)
        with pytest.raises(UserWarning, match=r"saves none.*auto_save=True"):
            trainer.fit(Regressor(), ckpt_path="auto")
        assert trainer.global_step == 0


@pytest.mark.parametrize("flags", [{"auto_save": True, "enable_checkpointing": False}, {"auto_save": False}])
def test_either_kind_of_saving_is_enough(flags, recwarn):
    quiet_trainer(**flags).fit(Regressor(), ckpt_path="auto")
    assert not recwarn
