"""`Trainer`: flags in, a runtime with the usual plugins out."""

from stepwell.trainer.trainer import Trainer

__all__ = ["Trainer"]
