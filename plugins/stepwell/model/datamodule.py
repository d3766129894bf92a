"""The data module that users subclass: the core's, with hooks and hyperparameters."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from functools import partial
from typing import Any, TypeVar

from torch.utils.data import DataLoader, IterableDataset

from stepwell.checkpoints import contents
from stepwell.checkpoints.format import files
from stepwell.checkpoints.live import Ties
from stepwell.hooks.signature import fit_hook
from stepwell.model.hook_methods import DataHooks
from stepwell.model.hyperparameters import HasHyperparameters
from stepwell.model.stored import build
from stepwell_runtime import api as core
from stepwell_runtime.api import overridden

_DataModule = TypeVar("_DataModule", bound="DataModule")


class DataModule(DataHooks, HasHyperparameters, core.DataModule):
    """Keeps the loaders of all stages, and their state, apart from the model."""

    CHECKPOINT_HYPER_PARAMS_KEY = "datamodule_hyper_parameters"
    CHECKPOINT_HYPER_PARAMS_NAME = "datamodule_hparams_name"
    CHECKPOINT_HYPER_PARAMS_TYPE = "datamodule_hparams_type"

    @classmethod
    def from_datasets(
        cls: type[_DataModule],
        train_dataset: Any = None,
        val_dataset: Any = None,
        test_dataset: Any = None,
        predict_dataset: Any = None,
        batch_size: int = 1,
        num_workers: int = 0,
        **arguments: Any,
    ) -> _DataModule:
        """A data module with a loader for each dataset, or for each in a list or dict of them.

        Training data is shuffled, unless it's an `IterableDataset`. `arguments` go to `__init__`, as do `batch_size`
        and `num_workers` if it names them.
        """
        settings = {"batch_size": batch_size, "num_workers": num_workers}
        named = inspect.signature(cls.__init__).parameters
        datamodule = cls(**{key: value for key, value in settings.items() if key in named}, **arguments)
        stages = {"train": train_dataset, "val": val_dataset, "test": test_dataset, "predict": predict_dataset}
        for stage, datasets in stages.items():
            if datasets is not None:
                setattr(datamodule, f"{stage}_dataloader", partial(_loaders, datasets, stage == "train", settings))
        return datamodule

    @classmethod
    def load_from_checkpoint(
        cls: type[_DataModule],
        checkpoint_path: Any,
        map_location: Any = None,
        hparams_file: Any = None,
        weights_only: bool = True,
        **overrides: Any,
    ) -> _DataModule:
        """Builds the data module with the hyperparameters and state in a checkpoint, as `Module`'s method does."""
        checkpoint = files.read_for_owner(checkpoint_path, map_location, weights_only)
        datamodule = build(cls, checkpoint, hparams_file, overrides, trusted=not weights_only)
        ties = Ties(checkpoint, owner=datamodule)
        contents.tie_data_module(ties, datamodule, checkpoint)
        if overridden(datamodule, "on_load_checkpoint"):
            with ties.for_hooks(checkpoint, [datamodule]):
                fit_hook(datamodule, "on_load_checkpoint", ("checkpoint",)).call(checkpoint=checkpoint)
        # Lightning keeps it under the class's name.
        if (state := checkpoint.get("datamodule", checkpoint.get(cls.__qualname__))) is not None:
            datamodule.load_state_dict(state)
        return datamodule


def _loaders(datasets: Any, shuffle: bool, settings: dict[str, Any]) -> Any:
    if isinstance(datasets, Mapping) and all(map(_is_dataset, datasets.values())):
        return {key: _loaders(each, shuffle, settings) for key, each in datasets.items()}
    if isinstance(datasets, list | tuple) and datasets and all(map(_is_dataset, datasets)):
        return [_loaders(each, shuffle, settings) for each in datasets]
    return DataLoader(datasets, shuffle=shuffle and not isinstance(datasets, IterableDataset), **settings)


def _is_dataset(value: Any) -> bool:
    """Tells a list of datasets from a list of samples, which is a dataset itself."""
    is_sample = isinstance(value, str | tuple | list | Mapping) or hasattr(value, "__array__")
    return isinstance(value, IterableDataset) or (hasattr(value, "__getitem__") and not is_sample)
