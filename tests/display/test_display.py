import io
import logging
import re
import sys
import threading

import pytest
import torch
from torch import nn

from stepwell.display import ModelSummary, ProgressBar
from tests.metrics.scripted import Scripted, quiet_trainer
from tests.models import Boom, Regressor, boom, loader


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def clock(monkeypatch):
    """The bar's time, which stands still until a test moves it."""
    now = [0.0]
    monkeypatch.setattr("stepwell.display.progress.perf_counter", lambda: now[0])
    return now


def slow(clock, seconds, name="loss"):
    def step(module, batch, index):
        clock[0] += seconds
        module.log(name, index / 4, prog_bar=True)

    return Scripted(train=step)


def test_off_a_terminal_there_is_a_plain_line_now_and_then(clock, capsys):
    quiet_trainer(enable_progress_bar=True).fit(slow(clock, 10), loader(7))
    assert capsys.readouterr().out.splitlines() == [
        "Epoch 0: 3/7  10.0 s/it  0:00:40 left  loss=0.5",
        "Epoch 0: 6/7  10.0 s/it  0:00:10 left  loss=1.25",
        "Epoch 0: 7/7  10.0 s/it  loss=1.5",
    ]


def test_a_skipped_batch_is_counted_when_it_has_been_passed_over(clock, capsys):
    trainer = quiet_trainer(enable_progress_bar=True)
    trainer.skip_batch(0, 1)
    trainer.on("fetch.completed", lambda _: clock.append(clock.pop() + 40))
    trainer.fit(slow(clock, 0), loader(3))
    assert re.findall(r"\d/3", capsys.readouterr().out)[:3] == ["1/3", "2/3", "3/3"]


def test_quick_epochs_do_not_flood_a_log(clock, capsys):
    quiet_trainer(enable_progress_bar=True, max_epochs=20).fit(slow(clock, 0.01))
    assert re.findall(r"Epoch \d+", capsys.readouterr().out) == ["Epoch 0", "Epoch 19"]


def test_a_stream_is_counted_without_a_total(clock, capsys):
    quiet_trainer(enable_progress_bar=True).fit(slow(clock, 20), (batch for batch in loader(3)))
    assert re.findall(r"\d/[\d?]", capsys.readouterr().out) == ["2/?", "3/3"]


def test_a_resumed_epoch_counts_on_from_its_place(clock, capsys):
    first = quiet_trainer(auto_save=True)
    first.on("train_batch.ready", boom, every=5)
    with pytest.raises(Boom):
        first.fit(slow(clock, 40), loader(6))
    quiet_trainer(enable_progress_bar=True).fit(slow(clock, 40), loader(6), ckpt_path=".pl_auto_save.ckpt")
    assert capsys.readouterr().out.startswith("Epoch 0: 5/6  40.0 s/it  0:00:40 left")


def test_refresh_rate_and_disable(clock, capsys):
    bar = ProgressBar(refresh_rate=3)
    quiet_trainer(enable_progress_bar=True, callbacks=bar).fit(slow(clock, 40), loader(7))
    assert re.findall(r"(\d)/7", capsys.readouterr().out) == ["3", "6", "7"]
    bar.disable()
    quiet_trainer(enable_progress_bar=True, callbacks=bar).fit(slow(clock, 40))
    assert capsys.readouterr().out == ""


def test_a_terminal_gets_bars_with_names_as_text_and_is_given_back_after_a_failure(clock, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "100")
    monkeypatch.setattr(sys, "stdout", terminal := Terminal())
    trainer, threads = quiet_trainer(enable_progress_bar=True), threading.active_count()
    trainer.on("train_batch.ready", boom, every=40)
    with pytest.raises(Boom):
        trainer.fit(slow(clock, 0.011, name="[/b]\x1b[31m"), loader(50))
    shown = terminal.getvalue()
    assert list(dict.fromkeys(re.findall(r"(?<![\d;\[])(\d+)/50", shown))) == ["0", "10", "20", "30", "39"]
    assert "━" in shown and r"[/b]\x1b[31m=" in shown and "\x1b[?25h" in shown[-20:]
    assert sys.stdout is terminal and threading.active_count() == threads


class Layered(Regressor):
    def __init__(self):
        super().__init__()
        self.layer = nn.Sequential(nn.Linear(4, 300), nn.BatchNorm1d(300), nn.Linear(300, 2))
        self.layer[0].requires_grad_(False).eval()
        self.example_input_array = torch.ones(5, 4)

    def forward(self, inputs):
        return self.layer(inputs + torch.rand(1))


def test_the_summary_lists_layers_sizes_and_totals():
    lines = [" ".join(line.split()) for line in ModelSummary(max_depth=-1).summarize(Layered()).splitlines()]
    assert lines[2:4] == ["layer Sequential train 2,702 [5, 4] [5, 2]", "layer.0 Linear eval 1,500 [5, 4] [5, 300]"]
    assert lines[-1] == "2,702 parameters: 1,202 trainable, 1,500 frozen, 0.01 MB"
    assert "0+ parameters" in ModelSummary().summarize(nn.Sequential(nn.LazyLinear(2)))


def test_the_summary_does_not_change_training(capsys):
    states = []
    for shown in (False, True):
        torch.manual_seed(0)
        quiet_trainer(enable_model_summary=shown).fit(module := Layered())
        states.append(module.state_dict())
    printed = capsys.readouterr().out
    assert printed.count("Sequential") == 1 and "layer.0" not in printed
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_results_are_printed_by_loader_unless_verbose_is_off(capsys):
    module = Scripted(test=lambda m, b, i: m.log("acc", m.loader / 8))
    quiet_trainer().test(module, [loader(), loader()], verbose=False)
    quiet_trainer().test(module, [loader(), loader()])
    assert capsys.readouterr().out.splitlines() == [
        "Test metric  Loader 0  Loader 1",
        "-----------  --------  --------",
        "acc                 0     0.125",
    ]


@pytest.mark.parametrize("host_has_logging", [False, True])
def test_messages_are_shown_during_a_run_unless_the_host_has_logging(capsys, monkeypatch, host_has_logging):
    log = logging.getLogger("stepwell")
    monkeypatch.setattr(logging.root, "handlers", [logging.NullHandler()] * host_has_logging)
    quiet_trainer().fit(Scripted(on_train_start=lambda m: log.info("hello")))
    assert ("hello" in capsys.readouterr().err) != host_has_logging
    assert (log.handlers, log.level) == ([], logging.NOTSET)
