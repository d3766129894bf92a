"""`wrap`: a `Module` made of a plain model, a step function and an optimizer."""

from __future__ import annotations

import inspect
import numbers
import re
import warnings
import zlib
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from stepwell.metrics.sizes import batch_size
from stepwell.model.module import Module
from stepwell.model.optimizing import Optimizing
from stepwell_runtime.api import MisconfigurationException, loss_weight_of

_Step = Callable[[Any, Any], Any]
#: `log` takes whole numbers as weights, and a "loss_weight" may be a fraction. A power of two leaves the mean exact.
_WEIGHT_SCALE = 2**20


def wrap(
    model: nn.Module,
    step: Callable[[Any, Any], Any],
    optimizer: Optimizer | Callable[[Iterable[nn.Parameter]], Optimizer],
    *,
    scheduler: Any = None,
    predict: Callable[[Any, Any], Any] | None = None,
    hparams: Mapping[str, Any] | None = None,
) -> Module:
    """A `Module` that trains `model` in place. The `state_dict` in its checkpoints is the model's own.

    Args:
        step: `step(model, batch)` returns the loss, or a dict with "loss". It trains, validates and tests. The loss and
            the dict's other numbers are logged with the prefix "train_", "val_" or "test_".
        optimizer: one that is kept from fit to fit, or a function that makes one from the parameters for each fit.
        scheduler: one, or a function that makes one from the optimizer. It steps after each epoch, unless it's given
            in a dict such as `{"scheduler": ..., "interval": "step"}`.
        predict: `predict(model, batch)`. By default the model is called with the batch, with the first item of a list
            or tuple, or with a dict as keywords.
        hparams: what sets this experiment apart, besides the model's layers and the optimizer's settings.
    """
    if not isinstance(model, nn.Module) or isinstance(model, Module):
        raise MisconfigurationException(
            f"wrap was given {model!r:.60} as its model. Give an instance of a plain nn.Module. "
            "A stepwell.Module goes to the trainer as it is."
        )
    predict = _call_model if predict is None else predict
    _check_function("step", step)
    _check_function("predict", predict)
    hparams = vars(hparams) if isinstance(hparams, Namespace) else hparams
    optimizing = Optimizing(model, optimizer, scheduler)
    module = Wrapped(model, step, predict, optimizing)
    module.save_hyperparameters({**_describe(model), **optimizing.hparams, **(hparams or {})})
    return module


class Wrapped(Module):
    """Holds the model as its child, but shows its layers and weights under the model's own names."""

    step: _Step
    predict: _Step

    def __init__(self, model: nn.Module, step: _Step, predict: _Step, optimizing: Optimizing) -> None:
        super().__init__()
        self.model = model
        # Not assigned, since a step that is an nn.Module would become a child.
        vars(self).update(step=step, predict=predict)
        self.optimizing = optimizing
        if (weight := next((each for each in model.parameters() if each.is_floating_point()), None)) is not None:
            self._witness = self._witness.to(weight.device, weight.dtype)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.model(*args, **kwargs)

    def training_step(self, batch: Any) -> Any:
        output = self.step(self.model, batch)
        if output is None:
            warnings.warn(
                "The step returned None, so its batch is skipped. To train, return the loss: "
                "the trainer calls backward and the optimizer.",
                stacklevel=1,
            )
        for name, value in _numbers(output):
            self.log(f"train_{name}", value, prog_bar=name != "loss_weight")
        return output

    def validation_step(self, batch: Any) -> Any:
        return self._evaluate("val", batch)

    def test_step(self, batch: Any) -> Any:
        return self._evaluate("test", batch)

    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Any:
        return self.predict(self.model, batch)

    def configure_optimizers(self) -> Any:
        if (rate := self.hparams.get("lr")) != self.hparams_initial.get("lr"):
            raise MisconfigurationException(
                f"hparams.lr was set to {rate}, as by the learning rate finder, but a wrapped model has the rate of "
                "its optimizer. Make the optimizer with that rate, and wrap the model again."
            )
        return self.optimizing.configure(self.model)

    def _evaluate(self, prefix: str, batch: Any) -> Any:
        output = self.step(self.model, batch)
        size, weight = batch_size(batch), loss_weight_of(output, torch.device("cpu"))
        for name, value in _numbers(output):
            count = round(float(weight) * _WEIGHT_SCALE) if name == "loss" and weight is not None else size
            if count or not size:  # A mean over no tokens is nan.
                self.log(f"{prefix}_{name}", value, prog_bar=name != "loss_weight", sync_dist=True, batch_size=count)
        return output

    @classmethod
    def load_from_checkpoint(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise MisconfigurationException(
            "A checkpoint can't build a wrapped model. Build it, and then call "
            "model.load_state_dict(stepwell.load_checkpoint(path)['state_dict']). For a file of SaveTrainedOnly, add "
            "strict=False."
        )

    # Standing for the model.

    @property
    def training(self) -> bool:
        return self.model.training

    @training.setter
    def training(self, mode: bool) -> None:
        if "model" in vars(self).get("_modules", ()):
            self.model.training = mode

    def named_modules(self, memo: Any = None, prefix: str = "", remove_duplicate: bool = True) -> Iterator[Any]:
        if memo is None or self not in memo:
            if memo is not None and remove_duplicate:
                memo.add(self)
            yield prefix, self
            yield from self.model.named_modules(memo, prefix, remove_duplicate)

    def get_submodule(self, target: str) -> nn.Module:
        return nn.Module.get_submodule(self.model, target)  # A scripted model's own refuses.

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.model.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.model.load_state_dict(*args, **kwargs)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        # Only a module around this one comes here, and it goes on to look for the child's weights by its name.
        own = {key: state_dict.pop(key) for key in list(state_dict) if key.startswith(prefix)}
        state_dict.update({f"{prefix}model.{key.removeprefix(prefix)}": value for key, value in own.items()})


def _check_function(name: str, function: Any) -> None:
    try:
        inspect.signature(function).bind("model", "batch")
    except TypeError:
        if isinstance(function, Optimizer):
            raise MisconfigurationException(
                f"wrap got an optimizer as {name}(model, batch). The order is wrap(model, step, optimizer)."
            ) from None
        raise MisconfigurationException(
            f"wrap can't call {function!r:.80} as {name}(model, batch). Give a function that takes those two."
        ) from None
    except ValueError:
        pass  # A built-in may have no signature.


def _call_model(model: nn.Module, batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return model(**batch)
    return model(batch[0] if isinstance(batch, list | tuple) else batch)


def _numbers(output: Any) -> list[tuple[str, Any]]:
    if output is None:
        return []
    if not isinstance(output, Mapping):
        if isinstance(output, numbers.Real) or (isinstance(output, Tensor) and output.numel() == 1):
            return [("loss", output)]
        found = f"tensor of shape {tuple(output.shape)}" if isinstance(output, Tensor) else type(output).__name__
        raise MisconfigurationException(
            f"The step returned a {found}. Return the loss as one number, or a dict with that under 'loss'."
        )
    return [
        (name, value)
        for name, value in output.items()
        if isinstance(value, numbers.Real) or (isinstance(value, Tensor) and (name == "loss" or not value.ndim))
    ]


def _describe(model: nn.Module) -> dict[str, str]:
    """The printed form shows what shapes don't, such as activations and rates of dropout."""
    model = getattr(model, "_orig_mod", model)
    printed = re.sub(r" at 0x[0-9a-fA-F]+", "", repr(model))
    return {"model": type(model).__name__, "layers": f"{zlib.crc32(printed.encode(errors='replace')):08x}"}
