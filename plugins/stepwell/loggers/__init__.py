"""Loggers, the plugin that feeds them, and hyperparameter files."""

from stepwell.loggers.csv_logger import CSVLogger
from stepwell.loggers.events import LoggedEvent
from stepwell.loggers.hparams_csv import load_hparams_from_tags_csv, save_hparams_to_tags_csv
from stepwell.loggers.hparams_yaml import load_hparams_from_yaml, save_hparams_to_yaml
from stepwell.loggers.logger import Logger
from stepwell.loggers.plugin import Logging
from stepwell.loggers.tensorboard_logger import TensorBoardLogger

__all__ = [
    "CSVLogger",
    "LoggedEvent",
    "Logger",
    "Logging",
    "TensorBoardLogger",
    "load_hparams_from_tags_csv",
    "load_hparams_from_yaml",
    "save_hparams_to_tags_csv",
    "save_hparams_to_yaml",
]
