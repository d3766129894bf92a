"""A process whose run has been resumed by another writes nothing more."""

import shutil
import threading
import uuid
import warnings
from pathlib import Path

import fsspec
import pytest

import stepwell as sw
from stepwell import storage
from stepwell.callbacks import ModelCheckpoint
from stepwell.loggers import CSVLogger, Logger
from tests.callbacks.helpers import Scored, names, trainer

LOST = "Another process .* has resumed this run"


def job(root="root", dirpath=None, logs=True, epochs=5):
    saver = ModelCheckpoint(dirpath, "{epoch}", save_last=True)
    logger = logs and CSVLogger(root, flush_logs_every_n_steps=1)
    return trainer(saver, max_epochs=epochs, default_root_dir=root, logger=logger, log_every_n_steps=1)


def frozen_at(run, step, meanwhile):
    def freeze(event):
        run.checkpoint_connector.wait()
        meanwhile()

    run.on("train_batch.completed", freeze, when=lambda _: run.global_step == step, name="freeze")
    return run


def everything(folder="."):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("options", "other_root", "ckpt_path"),
    [
        ({}, "root", "auto"),
        ({"logs": False}, "root", "last"),
        ({"dirpath": "out", "logs": False}, "root", "out/last.ckpt"),
        ({"dirpath": "out", "logs": False}, "elsewhere", "auto"),
    ],
)
def test_a_process_that_wakes_after_its_successor_has_finished_changes_no_file(options, other_root, ckpt_path):
    left = {}

    def successor():
        job(other_root, **options).fit(Scored(), ckpt_path=ckpt_path)
        left.update(everything())

    old = frozen_at(job(**options), 10, successor)
    with pytest.warns(UserWarning, match=LOST):
        old.fit(Scored(), ckpt_path="auto")
    with pytest.warns(UserWarning, match="isn't saved"):
        old.save_checkpoint(old.checkpoint_callback.last_model_path)
    assert old.global_step <= 12
    assert everything() == left
    assert not list(Path().rglob(".stepwell_writers"))


def test_nor_does_one_that_wakes_before_its_successor_has_saved():
    asleep, wake, ended = threading.Event(), threading.Event(), []
    old = frozen_at(job(), 10, lambda: (asleep.set(), wake.wait()))
    thread = threading.Thread(target=lambda: ended.append(old.fit(Scored(), ckpt_path="auto")))

    def let_it_run():
        before = everything()
        wake.set()
        thread.join()
        assert everything() == before

    with pytest.warns(UserWarning, match=LOST):
        thread.start()
        try:
            asleep.wait(60)
            frozen_at(job(), 9, let_it_run).fit(Scored(), ckpt_path="auto")
        finally:
            wake.set()
            thread.join()
    job("whole").fit(Scored())
    assert ended
    for name in ("metrics.csv", "hparams.yaml"):
        assert Path("root/lightning_logs/version_0", name).read_text() == (
            Path("whole/lightning_logs/version_0", name).read_text()
        )
    assert names("root/lightning_logs/version_0/checkpoints") == ["epoch=4.ckpt", "last.ckpt"]


def test_a_write_that_was_under_way_is_dropped(monkeypatch):
    write, calls = storage.write, []

    def slow_write(path, fill, *rest):
        def fill_and_freeze(file):
            fill(file)
            calls.append(path)
            if len(calls) == 4:  # The second last.ckpt.
                job(logs=False).fit(Scored(), ckpt_path="auto")

        return write(path, fill_and_freeze, *rest)

    monkeypatch.setattr(storage, "write", slow_write)
    old = job(logs=False)
    with pytest.warns(UserWarning, match=LOST):
        old.fit(Scored())
    assert names("root/checkpoints") == ["epoch=4.ckpt", "last.ckpt"]
    assert sw.load_checkpoint("root/checkpoints/last.ckpt")["global_step"] == 20


def test_it_needs_no_locks_and_works_on_an_object_store():
    root = f"memory://{uuid.uuid4().hex}"
    old = frozen_at(job(root, logs=False), 10, lambda: job(root, logs=False).fit(Scored(), ckpt_path="auto"))
    with pytest.warns(UserWarning, match=LOST):
        old.fit(Scored())
    memory = fsspec.filesystem("memory")
    found = {
        path.rpartition("/")[2]: sw.load_checkpoint(f"memory://{path}")["global_step"] for path in memory.find(root)
    }
    memory.rm(root, recursive=True)
    assert found == {"epoch=4.ckpt": 20, "last.ckpt": 20}


def copy_and_resume():
    shutil.copytree("root/a", "root/b")
    job(dirpath="root/b", logs=False).fit(Scored(), ckpt_path="auto")


@pytest.mark.parametrize(
    "other",
    [
        lambda: job(dirpath="root/a", logs=False).fit(Scored()),
        lambda: job(dirpath="root/b", logs=False).fit(Scored(), ckpt_path="root/a/last.ckpt"),
        copy_and_resume,
    ],
    ids=["another run in the same folder", "a branch", "a copy"],
)
def test_other_runs_under_the_same_root_disturb_nothing(other):
    first = frozen_at(job(dirpath="root/a", logs=False), 10, other)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", LOST)
        first.fit(Scored())
    assert sw.load_checkpoint(first.checkpoint_callback.last_model_path)["global_step"] == 20


def test_a_resumed_run_without_checkpoints_or_logs_writes_no_file():
    job(dirpath="out", logs=False, epochs=1).fit(Scored())
    before, run = everything(), trainer(max_epochs=2)
    run.on("train_batch.completed", lambda _: before.update(everything()))
    with pytest.warns(UserWarning, match="ModelCheckpoint"):
        run.fit(Scored(), ckpt_path="out/last.ckpt")
    assert sorted(map(str, before)) == ["out/epoch=0.ckpt", "out/last.ckpt"]


def test_another_kind_of_logger_is_not_flushed_or_ended_by_the_old_process():
    class Remote(Logger):
        def __init__(self):
            self.calls = []

        def log_metrics(self, metrics, step=None):
            pass

        def finalize(self, status):
            self.calls.append(status)

    def run():
        return trainer(ModelCheckpoint("out"), max_epochs=4, logger=Remote())

    new = run()
    old = frozen_at(run(), 10, lambda: new.fit(Scored(), ckpt_path="auto"))
    with pytest.warns(UserWarning, match=LOST):
        old.fit(Scored())
    assert (old.logger.calls, new.logger.calls) == ([], ["success"])


def test_a_successor_that_saved_nothing_is_still_noticed_and_the_next_one_tidies_up():
    def run(epochs):
        saver = ModelCheckpoint(monitor="score")
        return trainer(saver, max_epochs=epochs, default_root_dir="root", logger=CSVLogger("root"))

    scores = [1, 2, 2, 2, 0]
    old = frozen_at(run(4), 6, lambda: run(4).fit(Scored(scores), ckpt_path="auto"))
    with pytest.warns(UserWarning, match=LOST):
        old.fit(Scored(scores))
    rows = Path(old.log_dir, "metrics.csv").read_text().splitlines()[1:]
    assert [row.split(",")[0] for row in rows] == ["0", "1", "2", "3"]
    run(5).fit(Scored(scores), ckpt_path="auto")
    assert names("root") == ["lightning_logs"]
