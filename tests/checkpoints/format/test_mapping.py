"""A large checkpoint's weights go from their file into the module piece by piece."""

import sys
from pathlib import Path

import pytest
import torch

from stepwell.callbacks import ModelCheckpoint
from stepwell.checkpoints.format import files, mapping
from stepwell.loggers import CSVLogger
from tests.models import Regressor, quiet_trainer

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only there are files mapped")


@pytest.fixture(autouse=True)
def _small_sizes(monkeypatch):
    monkeypatch.setattr(mapping, "LARGE_FILE_BYTES", 0)
    monkeypatch.setattr(mapping, "PIECE_BYTES", 100_000)


class Wide(Regressor):
    def __init__(self, seed=0, frozen=100_000):
        torch.manual_seed(seed)
        super().__init__()
        self.trained = self.tied = torch.nn.Parameter(torch.randn(300, 301))
        self.transposed = torch.nn.Parameter(torch.randn(301, 300).T)
        self.frozen = torch.nn.Parameter(torch.randn(frozen), requires_grad=False)

    def training_step(self, batch, batch_idx):
        return self.loss(batch) + (self.trained * self.transposed).mean() * self.frozen[-1]

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def fit(module, epochs, path=None, **handlers):
    saver = ModelCheckpoint(".", "{epoch}", save_top_k=-1)
    trainer = quiet_trainer(max_epochs=epochs, callbacks=saver, logger=CSVLogger("logs"), log_every_n_steps=1)
    for signal, handler in handlers.items():
        trainer.on(signal.replace("__", "."), handler, durable=True)
    trainer.fit(module, ckpt_path=path)
    return module.state_dict()


def resident_parts_of_files():
    """For each checkpoint that is mapped, how many kB of it are in this process's memory."""
    entries = Path("/proc/self/smaps").read_text().split(str(Path.cwd()))[1:]
    return [int(each.partition("Rss:")[2].split()[0]) for each in entries if each.partition("\n")[0].endswith(".ckpt")]


@pytest.mark.parametrize("path", ["epoch=0.ckpt", "auto"])
def test_a_resume_is_exact_and_depends_on_no_file_afterwards(path):
    fit(Wide(), 1)
    maps = []

    def note(event):
        maps.append(len(resident_parts_of_files()))

    resumed = fit(Wide(seed=1), 2, path, checkpoint_loaded=note, train__started=note)
    assert maps == [1, 0]
    torch.testing.assert_close(resumed, fit(Wide(), 2), rtol=0, atol=0)


def test_weights_that_have_been_checked_and_copied_do_not_stay_in_memory():
    fit(Wide(frozen=5_000_000), 1)
    found = []

    def note(event):
        found.extend(resident_parts_of_files())

    fit(Wide(frozen=5_000_000), 1, "auto", checkpoint_loaded=note, restore__ready=note)
    assert len(found) == 2
    assert max(found) < 8_000


def test_weights_that_a_hook_keeps_outlive_their_file():
    class Keeping(Wide):
        def on_load_checkpoint(self, checkpoint):
            self.teacher = checkpoint["state_dict"]["frozen"]

    saved = fit(Wide(), 1)
    fit(module := Keeping(seed=1), 1, "epoch=0.ckpt")
    assert resident_parts_of_files() == []
    assert torch.equal(module.teacher, saved["frozen"])


def test_a_change_that_a_plugin_makes_to_the_loaded_weights_holds():
    saved = fit(Wide(), 1)
    loaded = fit(Wide(seed=1), 1, "epoch=0.ckpt", checkpoint_loaded=lambda e: e.checkpoint["state_dict"]["tied"].neg_())
    assert torch.equal(loaded["trained"], -saved["trained"])


def test_a_flipped_bit_is_still_found():
    fit(Wide(), 1)
    data = bytearray((path := Path("epoch=0.ckpt")).read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    with pytest.raises(files.CheckpointError, match="checksum"):
        fit(Wide(), 2, path)
