"""The trainer for `pytorch_lightning`."""

from pytorch_lightning.trainer.trainer import Trainer as LightningsTrainer

from stepwell.lightning.trainer import Preset, constructor_for


class Trainer(Preset, LightningsTrainer):  # type: ignore[misc]
    """Lightning's `Trainer`, with its arguments and its results, on Stepwell's runtime."""

    _package_name = "pytorch_lightning"
    __init__ = constructor_for(LightningsTrainer)
