"""Our callbacks, taking their settings from Lightning's and leaving their results there."""

from __future__ import annotations

import math
from typing import Any

import torch

from stepwell.callbacks import BasePredictionWriter, ModelCheckpoint, WeightAveraging
from stepwell.callbacks.weight_averaging import TRAINED_KEY
from stepwell.checkpoints import LoadEvent
from stepwell.metrics import Metrics, moments
from stepwell_runtime.api import Event, Runtime, fixed_name

_RESULTS = (
    "best_k_models",
    "best_model_path",
    "best_model_score",
    "kth_best_model_path",
    "kth_value",
    "current_score",
    "last_model_path",
)
_NAMING = (
    "CHECKPOINT_JOIN_CHAR",
    "CHECKPOINT_EQUALS_CHAR",
    "CHECKPOINT_NAME_LAST",
    "FILE_EXTENSION",
    "STARTING_VERSION",
)


class Checkpoints(ModelCheckpoint):
    _own_class: type

    def _metrics(self, trainer: Runtime) -> dict[str, Any]:
        """Lightning's names count the steps done, and scripts look for files by those names."""
        metrics = super()._metrics(trainer)
        return (
            metrics
            if "step" in trainer.require_plugin(Metrics).callback_metrics
            else {**metrics, "step": trainer.global_step}
        )

    def _borrowed(self, kept: dict[str, Any]) -> dict[str, Any]:
        theirs = vars(self)
        public = ("dirpath", "filename", "monitor", "verbose", "save_last", "save_top_k", "save_weights_only", "mode")
        intervals = {
            name: theirs[f"_{name}"] for name in ("every_n_train_steps", "every_n_epochs", "train_time_interval")
        }
        by_default = list(intervals.values()) == [0, 1, None]
        ours = ModelCheckpoint(
            **{name: theirs[name] for name in (*public, "auto_insert_metric_name")},
            **({} if by_default else intervals),
            save_on_train_epoch_end=theirs["_save_on_train_epoch_end"],
            enable_version_counter=theirs.get("_enable_version_counter", True),
            save_on_exception=theirs.get("save_on_exception"),
        )
        borrowed = {**vars(ours), **{name: kept[name] for name in ("_top_k", "_default_dirpath", "_passed") if kept}}
        borrowed["_unconfirmed"] = {}
        # Lightning's manual has these set on its own class, which lies behind ours.
        borrowed.update({name: getattr(self._own_class, name, getattr(ours, name)) for name in _NAMING})
        top_k = borrowed["_top_k"]
        vars(top_k).update({name: theirs[name] for name in _RESULTS})
        if not top_k.kth_best_model_path:
            top_k.kth_value = None
        return borrowed

    def _handed_back(self) -> dict[str, Any]:
        results = {name: getattr(self._top_k, name) for name in _RESULTS}
        scores = results["best_k_models"] = dict(self._top_k.best_k_models)
        if results["kth_value"] is None:
            results["kth_value"] = torch.tensor(math.inf if self.mode == "min" else -math.inf)
        if scores and not results["kth_best_model_path"] and self.save_top_k == -1:
            worst = (max if self.mode == "min" else min)(scores, key=lambda path: float(scores[path]))
            results.update(kth_best_model_path=worst, kth_value=scores[worst])
        return results


class Averaging(WeightAveraging):
    #: The hooks in which Lightning's updates and swaps the average, so that an override could hold that back.
    UNHEARD = ("on_train_batch_end", "on_train_epoch_end", "on_validation_epoch_start", "on_validation_epoch_end")

    def _borrowed(self, kept: dict[str, Any]) -> dict[str, Any]:
        theirs = vars(self)
        return kept or vars(WeightAveraging(theirs["_device"], theirs["_use_buffers"], **theirs["_kwargs"]))

    def should_update(self, step_idx: int | None = None, epoch_idx: int | None = None) -> bool:
        return step_idx is not None

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if "latest_update_step" in state_dict:  # Lightning wrote it, and `_read_file` finds the rest.
            self._seen_step = state_dict["latest_update_step"]
        else:
            super().load_state_dict(state_dict)

    @fixed_name("{cls}._after_batch")
    def _after_batch(self, event: Event) -> None:
        trainer = event.trainer
        if trainer.global_step != self._seen_step and self.should_update(step_idx=trainer.global_step - 1):
            self._update()
        if moments.epoch_data_ended(trainer) and self.should_update(epoch_idx=trainer.current_epoch):
            self._update()
        self._seen_step = trainer.global_step

    def _read_file(self, event: LoadEvent) -> None:
        checkpoint = event.checkpoint
        if "averaging_state" in checkpoint and TRAINED_KEY not in checkpoint:
            self._find_tensors(event.module)
            self.n_averaged, self._loaded = int(checkpoint["averaging_state"]["n_averaged"]), True
            self._average = {name: checkpoint["state_dict"][name] for name in self._owners if self.n_averaged}
            checkpoint["state_dict"], self._owners, self._trained = checkpoint["current_model_state"], {}, None
        super()._read_file(event)


class PredictionWriter(BasePredictionWriter):
    def _borrowed(self, kept: dict[str, Any]) -> dict[str, Any]:
        return vars(BasePredictionWriter())

    def _after_all(self, event: Event) -> None:
        if self.interval != "batch":
            predictions = self._predictions[0] if len(self._predictions) == 1 else self._predictions
            self.write_on_epoch_end(event.trainer, event.module, predictions, self._indices)
