"""The examples, at a small size."""

import importlib.util
import os
import re
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path
from unittest import mock

import pytest
import torch

import stepwell as sw
from tests.core.parts import assert_same_bits
from tests.models import Boom, boom

EXAMPLES = Path(__file__).parents[1] / "examples"


def example(name):
    spec = importlib.util.spec_from_file_location(name, EXAMPLES / f"{name}.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture
def run(monkeypatch, capsys):
    def run(name, flags):
        monkeypatch.setattr(sys, "argv", [name, *flags.split()])
        with mock.patch.dict(os.environ):
            example(name).main()
        return capsys.readouterr().out

    return run


def figure(pattern, output):
    return float(re.search(pattern.replace("#", r"(\d+\.\d+)"), output)[1])


def test_the_demo_continues_after_ctrl_c_and_ends_like_an_unbroken_run(run):
    size = "--epochs=14 --width=12"

    def start():
        return subprocess.Popen(
            [sys.executable, "-u", EXAMPLES / "digits.py", *size.split()],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            # A shell leaves SIGINT ignored in its background jobs, and children inherit that.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )

    with start() as process:
        assert any("after 5 epochs" in line for line in process.stdout)
        process.send_signal(signal.SIGINT)
        interrupted = process.stdout.read()
    assert process.returncode == 130
    assert "again to continue" in interrupted
    assert "Traceback" not in interrupted and "test accuracy" not in interrupted

    with start() as process:
        resumed = process.stdout.read()
    unbroken = run("digits", f"{size} --root=unbroken")
    assert re.search(r"Continuing from .*epoch \d+", " ".join(resumed.split()))
    assert "Warning" not in resumed
    assert resumed.splitlines()[-1] == unbroken.splitlines()[-1]
    assert figure("test accuracy #", unbroken) >= 0.95
    assert os.listdir("runs/digits/lightning_logs") == ["version_0"]
    (first,), (second,) = (Path(root).rglob("last*.ckpt") for root in ("runs/digits", "unbroken"))
    assert_same_bits(sw.load_checkpoint(first)["state_dict"], sw.load_checkpoint(second)["state_dict"])


def test_the_demo_tests_on_images_that_it_neither_trains_nor_validates_on():
    fitted, tested = example("digits").Digits(), example("digits").Digits()
    fitted.setup("fit")
    tested.setup("test")
    loaders = fitted.train_dataloader(), fitted.val_dataloader(), tested.test_dataloader()
    assert sorted(row for loader in loaders for row in loader.dataset.indices) == list(range(1797))


def test_the_gan_learns_where_the_ink_is(run):
    untrained = figure("by # a pixel", run("gan", "--epochs=0 --width=32 --root=untrained"))
    assert figure("by # a pixel", run("gan", "--epochs=12 --width=32")) < untrained / 2


def test_the_transformer_beats_the_frequencies_of_the_characters(run):
    counts = torch.tensor(list(Counter(example("char_transformer").TEXT).values()))
    entropy = -(counts / counts.sum() * torch.log2(counts / counts.sum())).sum()
    output = run("char_transformer", "--steps=80 --width=32 --layers=1 --context=16")
    assert figure("# bits a character", output) < entropy - 0.3


def test_k_fold_scores_each_fold(run):
    output = run("kfold", "--folds=3 --epochs=2")
    assert re.findall(r"fold (\d): ", output) == ["0", "1", "2"]
    assert figure("accuracy # ±", output) > 0.8


@pytest.mark.parametrize("handler", [boom, lambda event: event.trainer.suspend(Boom())], ids=["failure", "suspension"])
@pytest.mark.parametrize(
    ("signal_name", "epoch", "batch"),
    [
        ("forward.processed", 1, 2),
        ("forward.processed", 0, 0),
        ("validation.ready", 1, None),
        ("train.completed", 1, None),
    ],
)
def test_k_fold_resumes_within_its_fold(handler, signal_name, epoch, batch):
    kfold = example("kfold")

    def fit(root, interrupt=None):
        torch.manual_seed(0)
        trainer, model, data, batches = kfold.make_trainer(2, root), kfold.Classifier(8), kfold.Folds(3), []
        trainer.limit_train_batches = 4
        trainer.on("train_batch.completed", lambda event: batches.append(data.fold))
        if interrupt is None:
            trainer.fit(model, datamodule=data, ckpt_path="auto")
            return model, trainer.fit_loop.progress.scores, batches

        def there(event):
            at = (data.fold, trainer.current_epoch, getattr(event, "batch_idx", None))
            return at == (1, epoch, batch) and not trainer.sanity_checking

        trainer.on(signal_name, interrupt, when=there)
        with pytest.raises(Boom):
            trainer.fit(model, datamodule=data)
        return batches

    expected, expected_scores, all_batches = fit("unbroken")
    before = fit("broken", handler)
    model, scores, after = fit("broken")
    assert before + after == all_batches == [0] * 8 + [1] * 8 + [2] * 8
    assert scores == expected_scores
    assert_same_bits(model, expected)
