"""A home for a model's data."""

from __future__ import annotations

from typing import Any

from stepwell_runtime.signatures import placeholder


class DataSource:
    """The methods through which a data module, or a module, provides data."""

    #: Whether `prepare_data` runs on the first process of every machine, or of the first machine only.
    prepare_data_per_node = True

    @placeholder
    def prepare_data(self) -> None:
        """Downloads or writes files. Only one process calls it, so it should set no attributes."""

    @placeholder
    def setup(self, stage: str) -> None:
        """Called on every process when a run begins. `stage` is "fit", "validate", "test" or "predict"."""

    @placeholder
    def teardown(self, stage: str) -> None:
        """Called when a run ends, however it ends."""

    @placeholder
    def train_dataloader(self) -> Any:
        """Any iterable of batches. A list or dict of loaders gives a list or dict of batches."""

    @placeholder
    def val_dataloader(self) -> Any:
        """Any iterable of batches, or a list of loaders to run one after another."""

    @placeholder
    def test_dataloader(self) -> Any:
        """Any iterable of batches, or a list of loaders to run one after another."""

    @placeholder
    def predict_dataloader(self) -> Any:
        """Any iterable of batches, or a list of loaders to run one after another."""


class DataModule(DataSource):
    """Keeps the loaders of all stages, and their state, apart from the model."""

    #: The runtime that last used this data module.
    trainer: Any = None

    @placeholder
    def state_dict(self) -> dict[str, Any]:
        """What to keep in checkpoints."""
        return {}

    @placeholder
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes back what `state_dict` returned, before the loaders are asked for."""

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name != "trainer"}
