"""Keeping an average of the weights, and validating, saving and ending with it."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn, get_swa_multi_avg_fn

from stepwell.checkpoints import CheckpointEvent, LoadEvent
from stepwell.checkpoints.names import uncompiled
from stepwell.hooks import Callback
from stepwell.hooks.adapter import callbacks_of
from stepwell.metrics import moments
from stepwell.metrics.scores import check_choice
from stepwell.orders import Slot
from stepwell_runtime.api import STEP_ENDS, Event, MisconfigurationException, Order, Runtime, fixed_name, whole_number

#: Where a checkpoint whose "state_dict" is the average keeps the weights that training goes on from.
TRAINED_KEY = "unaveraged_state_dict"
#: The buffers that describe the activations, and so belong with the weights. A mask, a counter or a queue doesn't.
_STATISTIC = re.compile(r"(running|moving)_?(mean|av|var|std|cov)")


class WeightAveraging(Callback):
    """Averages the weights as they are trained: equally (SWA), or with `decay` exponentially (EMA).

    The average is what validation sees, what a checkpoint's "state_dict" holds, and what `fit` leaves in the module.
    docs/hooks.md describes the arguments.
    """

    def __init__(
        self,
        device: torch.device | str | int | None = None,
        use_buffers: bool = True,
        *,
        decay: float | None = None,
        interval: str = "step",
        update_every_n_steps: int = 1,
        update_starting_at_step: int | None = None,
        update_starting_at_epoch: int | None = None,
        avg_fn: Callable[[Tensor, Tensor, Any], Tensor] | None = None,
        multi_avg_fn: Callable[[Any, Any, Any], None] | None = None,
    ) -> None:
        super().__init__()
        check_choice("interval", interval, "step", "epoch")
        if decay is not None and not (isinstance(decay, int | float) and 0 <= decay <= 1):
            raise MisconfigurationException(f"decay={decay!r} is not allowed. Give a number from 0 to 1, like 0.999.")
        if sum(each is not None for each in (decay, avg_fn, multi_avg_fn)) > 1:
            raise MisconfigurationException("decay, avg_fn and multi_avg_fn each say how to average. Give only one.")
        self.device = None if device is None else torch.device(device)
        self.use_buffers, self.decay, self.interval = use_buffers, decay, interval
        self.update_every_n_steps = whole_number("update_every_n_steps", update_every_n_steps, 1)
        self.update_starting_at_step = whole_number("update_starting_at_step", update_starting_at_step or 0, 0)
        self.update_starting_at_epoch = whole_number("update_starting_at_epoch", update_starting_at_epoch or 0, 0)
        self._avg_fn, self._multi_avg_fn = avg_fn, multi_avg_fn
        #: The number of updates so far.
        self.n_averaged = 0
        self._average: dict[str, Tensor] = {}
        #: The trained weights, while the module holds the average in their place.
        self._trained: dict[str, Tensor] | None = None
        self._seen_step = 0
        self._loaded = False
        #: During a run, each averaged tensor's owner and attribute. A module may assign its buffers anew.
        self._owners: dict[str, tuple[nn.Module, str]] = {}
        #: For each name of a floating-point tensor, its first one. Some of those are buffers that aren't averaged.
        self._aliases: dict[str, str] = {}
        #: The averaged tensors that hold an infinity, as a mask does. `None` until the run's first update.
        self._infinite: list[str] = []

    def should_update(self, step_idx: int | None = None, epoch_idx: int | None = None) -> bool:
        """Asked after each optimizer step with `step_idx`, and after each epoch's last batch with `epoch_idx`."""
        if step_idx is None:
            return self.interval == "epoch"
        return self.interval == "step" and (step_idx - self.update_starting_at_step) % self.update_every_n_steps == 0

    def state_dict(self) -> dict[str, Any]:
        return {
            "version": 1,
            "average": dict(self._average),
            # During a run they get a key of their own.
            "trained": None if self._owners else self._trained,
            "n_averaged": self.n_averaged,
            "seen_step": self._seen_step,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._average = {name: tensor.clone() for name, tensor in state_dict["average"].items()}
        self._trained, self.n_averaged = state_dict["trained"], state_dict["n_averaged"]
        self._seen_step, self._loaded = state_dict["seen_step"], True

    def subscribe(self, trainer: Runtime) -> None:
        if not moments.fitting(trainer):
            return
        if any(isinstance(each, WeightAveraging) and each is not self for each in callbacks_of(trainer)):
            raise MisconfigurationException("The module can hold only one average. Give only one WeightAveraging.")
        if trainer.ranks.shards_weights:
            raise MisconfigurationException(
                "WeightAveraging needs the whole weights in each process, and strategy='fsdp' shards them. "
                "Leave the callback out, or give strategy='ddp'."
            )
        swaps: dict[str, Any] = {
            "restore.processed": self._begin,
            "train.ready": self._use_trained,
            "validation.ready": self._use_average,
            "validation.completed": self._use_trained,
            "train.processed": self._use_average,
        }
        moments.listen(trainer, Order.PLACE, swaps)
        moments.listen(trainer, Order.DECIDE, dict.fromkeys(STEP_ENDS, self._after_batch))
        # Last of all: after an interrupted step has been undone, the states loaded, and the auto-save written.
        ends = {f"run.{state}": self._end for state in ("completed", "failed", "suspended")}
        files: dict[str, Any] = {"checkpoint.processed": self._write_file, "checkpoint_loaded": self._read_file}
        moments.listen(trainer, Slot.AFTER_REPORT, {"resumed": self._arrive, **files, **ends})

    # A run.

    def _begin(self, event: Event) -> None:
        self._find_tensors(event.module)
        # Looked for now and not in a step, since that waits for the device.
        self._infinite = [name for name, now in self._current().items() if _holds_infinity(now)]
        if self._loaded:
            # Earlier releases averaged every buffer.
            left_alone = self._aliases.keys() - self._owners.keys()
            self._average = {name: each for name, each in self._average.items() if name not in left_alone}
            if self._average and self._average.keys() != self._owners.keys():
                raise MisconfigurationException(
                    f"The saved average and the module differ in {sorted(self._average.keys() ^ self._owners.keys())}. "
                    "Resume with the same module and the same use_buffers."
                )
        elif event.trainer.global_step == 0 or not self._continues():
            self._average, self._trained, self.n_averaged = {}, None, 0
            self._seen_step = event.trainer.global_step
        self._loaded = False
        current = self._current() if self._average else {}
        self._average = {name: self._average[name].to(self.device or now.device) for name, now in current.items()}

    def _continues(self) -> bool:
        """Whether the module is as the last `fit` left it."""
        if self._average.keys() != self._owners.keys():
            return False
        current = self._current()
        return self._trained is None or all(torch.equal(now, self._average[n].to(now)) for n, now in current.items())

    def _find_tensors(self, module: nn.Module) -> None:
        self._owners, self._aliases = {}, {}
        saved = module.state_dict(keep_vars=True)
        named: list[tuple[str, Tensor]] = list(module.named_parameters(remove_duplicate=False))
        parameters = dict(named)
        if self.use_buffers:
            named += [(name, each) for name, each in module.named_buffers(remove_duplicate=False) if name in saved]
        first_names: dict[int, str] = {}
        for path, tensor in named:
            if tensor.is_floating_point() or tensor.is_complex():
                name = uncompiled(path)
                self._aliases[name] = first_names.setdefault(id(tensor), name)
                owner, _, attribute = path.rpartition(".")
                if path in parameters or _STATISTIC.search(attribute):
                    self._owners.setdefault(self._aliases[name], (module.get_submodule(owner), attribute))

    def _current(self) -> dict[str, Tensor]:
        return {name: getattr(owner, attribute) for name, (owner, attribute) in self._owners.items()}

    def _end(self, event: Event) -> None:
        if self._owners:
            (self._use_average if event.state == "completed" else self._use_trained)(event)
        self._owners = {}
        self._average = {name: tensor.cpu() for name, tensor in self._average.items()}
        if self._trained is not None:
            self._trained = {name: tensor.cpu() for name, tensor in self._trained.items()}

    # Averaging.

    @fixed_name("{cls}._after_batch")
    def _after_batch(self, event: Event) -> None:
        trainer = event.trainer
        step, epoch = trainer.global_step, trainer.current_epoch
        if step > self.update_starting_at_step and epoch >= self.update_starting_at_epoch:
            after_step = step != self._seen_step and self.should_update(step_idx=step - 1)
            # Before the epoch's validation, so that its score and its checkpoint are of the same weights.
            if after_step or (moments.epoch_data_ended(trainer) and self.should_update(epoch_idx=epoch)):
                self._update()
        self._seen_step = step

    @torch.no_grad()
    def _update(self) -> None:
        current = self._current()
        if not self.n_averaged:
            # In half precision, a slow average would round every update away.
            self._average = {
                name: now.to(self.device or now.device, torch.promote_types(now.dtype, torch.float32), copy=True)
                for name, now in current.items()
            }
        elif current:
            averages = list(self._average.values())
            news = [current[name].to(average) for name, average in self._average.items()]
            if self._avg_fn is not None:
                for average, new in zip(averages, news, strict=True):
                    average.copy_(self._avg_fn(average, new, self.n_averaged))
            else:
                usual: Any = get_swa_multi_avg_fn() if self.decay is None else get_ema_multi_avg_fn(self.decay)
                (self._multi_avg_fn or usual)(averages, news, self.n_averaged)
            self._keep_infinities(current)
        self.n_averaged += 1

    def _keep_infinities(self, current: dict[str, Tensor]) -> None:
        """Averaging subtracts, and so turns an infinity into NaN."""
        for name in self._infinite:
            average, now = self._average[name], current[name].to(self._average[name])
            average.copy_(torch.where(now.isinf(), now, average))

    # Swapping.

    @fixed_name("{cls}._use_average")
    def _use_average(self, event: Event) -> None:
        if self._average and self._trained is None:
            current = self._current()
            self._trained = {
                name: now.detach().to(self.device or now.device, copy=True) for name, now in current.items()
            }
            self._put(self._average)

    @fixed_name("{cls}._use_trained")
    def _use_trained(self, event: Event) -> None:
        if self._trained is not None:
            self._put(self._trained)
            self._trained = None

    def _arrive(self, event: Event) -> None:
        validation, train = (event.trainer.machine(name) for name in ("validation", "train"))
        if self._trained is not None:
            self._put(self._average)  # The resume has just put the trained buffers back.
        elif validation.state == "processed" or (train.is_open and train.state in ("processed", "completed")):
            # A pass that was cut among its end hooks goes on without the signal that brings the average in.
            self._use_average(event)

    @torch.no_grad()
    def _put(self, weights: dict[str, Tensor]) -> None:
        for name, now in self._current().items():
            now.copy_(weights.get(name, now))

    # Checkpoints.

    def _write_file(self, event: CheckpointEvent) -> None:
        if self._average and self._owners:
            replaced = self._replace_in(event.checkpoint["state_dict"], self._average)
            if not event.weights_only:
                event.checkpoint[TRAINED_KEY] = self._trained or replaced

    def _read_file(self, event: LoadEvent) -> None:
        trained = event.checkpoint.get(TRAINED_KEY) or (self._trained if self._loaded else None)
        self._trained = None
        if trained:
            self._find_tensors(event.module)
            self._replace_in(event.checkpoint["state_dict"], trained)
            self._owners = {}

    def _replace_in(self, state_dict: dict[str, Any], weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """Puts `weights` under each of their names, and returns what was there."""
        replaced = {}
        for key, value in list(state_dict.items()):
            if (name := self._aliases.get(uncompiled(key), "")) in weights:
                replaced[name], state_dict[key] = value, weights[name].to(value, copy=True)
        return replaced


def _holds_infinity(tensor: Tensor) -> bool:
    return not (tensor.is_sparse or nn.parameter.is_lazy(tensor)) and bool(tensor.isinf().any())


class EMAWeightAveraging(WeightAveraging):
    """`WeightAveraging` with an exponential average by default."""

    def __init__(
        self,
        device: torch.device | str | int | None = None,
        use_buffers: bool = True,
        decay: float = 0.999,
        **options: Any,
    ) -> None:
        super().__init__(device, use_buffers, decay=decay, **options)
