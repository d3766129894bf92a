import sys
from types import SimpleNamespace

import pytest

from tests.metrics.scripted import Scripted, quiet_trainer
from tests.models import loader


@pytest.fixture
def shell(monkeypatch):
    """Stands for a kernel's shell, and keeps what is published. tests/test_neighbours.py has a real one."""
    shell = SimpleNamespace(kernel=object(), sent=[])
    shell.display_pub = SimpleNamespace(publish=lambda data, **options: shell.sent.append({**data, **options}))
    monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=lambda: shell))
    monkeypatch.setattr("stepwell.display.progress.perf_counter", lambda: 0.0)
    return shell


def test_a_run_has_one_output_that_is_updated_with_names_as_text(shell, capsys):
    module = Scripted(train=lambda module, *_: module.log("<script>&", 1.0, prog_bar=True))
    quiet_trainer(enable_progress_bar=True, max_epochs=50).fit(module)
    first, last = shell.sent
    assert first["transient"] == last["transient"] and last["update"] and "update" not in first
    assert "&lt;script&gt;&amp;=1" in last["text/html"] and "<script>" not in last["text/html"]
    assert 'value="4" max="4"' in last["text/html"] and last["text/plain"] == "Epoch 49: 4/4  <script>&=1"
    assert capsys.readouterr().out == ""


def test_a_paused_run_shows_the_batch_that_it_stands_at(shell):
    run = quiet_trainer(enable_progress_bar=True).start(Scripted(), (batch for batch in loader(5)), paused=True)
    run.step(3)
    shown = shell.sent[-1]
    run.resume()
    run.wait()
    assert shown["text/plain"] == "Epoch 0: 3/?" and "value=" not in shown["text/html"]


def test_without_a_kernel_there_is_text_and_ipython_is_not_imported(shell, monkeypatch, capsys):
    del shell.kernel
    quiet_trainer(enable_progress_bar=True).fit(Scripted())
    monkeypatch.delitem(sys.modules, "IPython")
    quiet_trainer(enable_progress_bar=True).fit(Scripted())
    assert capsys.readouterr().out == "Epoch 0: 4/4\n" * 2
    assert shell.sent == [] and "IPython" not in sys.modules
