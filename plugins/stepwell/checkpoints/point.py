"""A checkpoint in host memory, which a run can go back to many times."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from stepwell.checkpoints import live
from stepwell.checkpoints.format.codec import Decoder, Encoder
from stepwell.checkpoints.search import Loaded
from stepwell_runtime.api import Runtime, handed_out, internal, map_tensors


@handed_out
class Point:
    """What `trainer.capture()` returns. `rewind` takes it, and so does `ckpt_path`."""

    def __init__(
        self, runtime: Runtime, checkpoint: dict[str, Any], path: str | None = None, *, copy: bool, trusted: bool = True
    ) -> None:
        self.epoch: int = checkpoint.get("epoch", 0)
        self.global_step: int = checkpoint.get("global_step", 0)
        self._name = path or "a captured point"
        self._trusted = trusted
        # Encoded as for a file, so that what comes back is what a resume would get.
        self._encoded = Encoder(copy, objects=partial(live.objects_of, runtime)).encode(checkpoint)
        #: Without a copy it shares the live tensors, and serves only to undo what has just failed.
        self._reusable = copy or path is not None

    @internal
    def load(self) -> Loaded:
        """A checkpoint that can be changed and applied, while this point stays as it is."""
        decoder = Decoder(unpickle=self._trusted)
        stored = map_tensors(torch.clone if self._reusable else torch.detach, self._encoded)
        return Loaded(self._name, decoder.decode(stored), decoder.left_out)

    def __repr__(self) -> str:
        return f"<Point at epoch {self.epoch}, step {self.global_step}>"
