"""A runtime's flags, checked once, and what follows from them and the loaders."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import timedelta

from stepwell_runtime import intervals, limits
from stepwell_runtime.errors import MisconfigurationException
from stepwell_runtime.optim import guards


class Settings:
    """The flags that the loops read. Each is an attribute of the runtime. docs/trainer.md describes them."""

    def __init__(
        self,
        *,
        limit_train_batches: int | float | None = None,
        limit_val_batches: int | float | None = None,
        limit_test_batches: int | float | None = None,
        limit_predict_batches: int | float | None = None,
        val_check_interval: int | float | str | timedelta | None = None,
        check_val_every_n_epoch: int | None = 1,
        validate_at_end: bool | None = False,
        num_sanity_val_steps: int | None = 2,
        fast_dev_run: int | bool = False,
        accumulate_grad_batches: int | Mapping[int, int] | None = 1,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
        terminate_on_nan: bool | None = False,
        reload_dataloaders_every_n_epochs: int = 0,
        inference_mode: bool = True,
    ) -> None:
        self.limit_train_batches = limits.count_or_fraction("limit_train_batches", limit_train_batches)
        self.limit_val_batches = limits.count_or_fraction("limit_val_batches", limit_val_batches)
        self.limit_test_batches = limits.count_or_fraction("limit_test_batches", limit_test_batches)
        self.limit_predict_batches = limits.count_or_fraction("limit_predict_batches", limit_predict_batches)
        self.val_check_interval: int | float | str | timedelta
        if isinstance(val_check_interval, str | timedelta):
            intervals.parse("val_check_interval", val_check_interval)
            self.val_check_interval = val_check_interval
        else:
            self.val_check_interval = limits.count_or_fraction("val_check_interval", val_check_interval, least=1)
        self.validate_at_end = limits.switch("validate_at_end", validate_at_end)
        self.check_val_every_n_epoch = check_val_every_n_epoch
        if check_val_every_n_epoch is not None:
            if isinstance(check_val_every_n_epoch, float):
                raise MisconfigurationException(
                    f"check_val_every_n_epoch={check_val_every_n_epoch} is not allowed. Give an int from 1 up, or "
                    "None. For a fraction of an epoch, use val_check_interval."
                )
            limits.whole_number("check_val_every_n_epoch", check_val_every_n_epoch, 1, ", or None")
        elif isinstance(self.val_check_interval, float) and self.val_check_interval != 1.0:
            raise MisconfigurationException(
                f"val_check_interval={val_check_interval} is a fraction of an epoch, but check_val_every_n_epoch=None "
                "counts across epochs. Give a number of batches, such as val_check_interval=1000."
            )
        sanity = limits.maximum("num_sanity_val_steps", 2 if num_sanity_val_steps is None else num_sanity_val_steps)
        self.num_sanity_val_steps: int | float = float("inf") if sanity == -1 else sanity or 0
        self.accumulate_grad_batches = limits.accumulation(accumulate_grad_batches)
        guards.check_clipping(gradient_clip_val, gradient_clip_algorithm)
        self.gradient_clip_val = gradient_clip_val
        self.gradient_clip_algorithm = gradient_clip_algorithm
        self.terminate_on_nan = limits.switch("terminate_on_nan", terminate_on_nan)
        self.reload_dataloaders_every_n_epochs = limits.whole_number(
            "reload_dataloaders_every_n_epochs", reload_dataloaders_every_n_epochs, 0
        )
        self.inference_mode = limits.switch("inference_mode", inference_mode)
        self.fast_dev_run = fast_dev_run
        if not isinstance(fast_dev_run, bool):
            self.fast_dev_run = limits.whole_number("fast_dev_run", fast_dev_run, 0, ", or True")
        if fast_dev_run:
            self.limit_train_batches = self.limit_val_batches = int(fast_dev_run)
            self.limit_test_batches = self.limit_predict_batches = int(fast_dev_run)
            self.val_check_interval, self.check_val_every_n_epoch, self.num_sanity_val_steps = 1.0, 1, 0
