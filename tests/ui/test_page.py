"""The page in real Chromium, served by a real `stepwell ui`, on runs that train in this process."""

import math
import os
import re
import signal
import subprocess
import sys
import threading
import time

import pytest
from playwright.sync_api import expect

import stepwell as sw
from tests.models import Boom, Regressor, loader, quiet_trainer

MARKUP = "<b id=injected>bold</b>"


class Steered(Regressor):
    def __init__(self):
        super().__init__()
        self.moving, self.ending = threading.Event(), threading.Event()
        self.moving.set()
        self.poisoned = self.failing = False

    def training_step(self, batch, batch_idx):
        time.sleep(0.02)
        if self.failing:
            raise Boom(MARKUP)
        self.log("double", math.nan if self.poisoned else 2.0 * self.global_step)
        self.log(MARKUP, 1.0)
        return self.loss(batch)

    def on_before_backward(self, loss):
        self.moving.wait()

    def teardown(self, stage):
        if self.failing:
            self.ending.wait()


class Other(Steered):
    pass


@pytest.fixture
def start():
    started = []

    def start(model):
        trainer = quiet_trainer(max_epochs=-1, limit_val_batches=0, enable_checkpointing=False, watchdog=False)
        started.append((model, trainer.start(model, loader(50))))
        return trainer, started[-1][1]

    yield start
    for model, handle in started:
        model.moving.set()
        model.ending.set()
        handle.stop()
        if not model.failing:
            handle.wait(20)


def test_the_controls_steer_a_run_from_the_keyboard(page, server, start):
    page.goto(server.url)
    expect(page.get_by_text("No live runs")).to_be_visible()
    trainer, handle = start(Steered())
    expect(page.locator("#status")).to_have_text("Running")
    expect(page.locator("#pace")).to_have_text(re.compile(r"\d"))
    feedback = page.locator("#feedback")

    page.get_by_role("button", name="Pause").press("Enter")
    expect(feedback).to_contain_text("Paused at step")
    step = trainer.global_step
    assert handle.status == "paused"
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(feedback).to_have_text(f"Stepped, and paused at step {step + 1}.")
    expect(page.locator("#global-step")).to_have_text(str(step + 1))
    expect(page.locator("#machines tr", has_text="backward").locator("td").nth(1)).to_have_text(str(step + 1))

    for text, answer in (("fast", "is not a learning rate"), ("2e-2", "is now 0.02")):
        page.get_by_label("New learning rate").fill(text)
        page.keyboard.press("Enter")
        expect(feedback).to_contain_text(answer)
    assert trainer.optimizers[0].param_groups[0]["lr"] == 0.02
    expect(page.locator("#changes")).to_contain_text("0.02")

    page.get_by_role("button", name="Save").press("Enter")
    expect(feedback).to_contain_text("Saved ")
    assert sw.load_checkpoint(feedback.inner_text().removeprefix("Saved "))["global_step"] == step + 1

    page.get_by_role("button", name="Resume").press("Enter")
    expect(page.locator("#status")).to_have_text("Running")
    page.get_by_role("button", name="Stop").press("Enter")
    expect(page.get_by_role("button", name="Confirm stop")).to_be_focused()
    assert handle.status == "running"
    page.keyboard.press("Enter")
    expect(page.locator("#status")).to_have_text("Ended")
    assert handle.status == "stopped"
    expect(page.get_by_role("button", name="Save")).to_be_disabled()

    server.kill()
    expect(page.locator("#notice")).to_contain_text("lost its server")


def test_curves_have_gaps_and_values_and_outlast_a_reload(page, server, start):
    model = Steered()
    _, handle = start(model)
    page.goto(server.url)
    figure = page.locator("figure", has_text="double")
    expect(figure.locator(".curve")).to_have_attribute("d", re.compile("L.*L"))
    model.poisoned = True
    expect(figure.locator("b")).to_have_text("NaN")
    model.poisoned = False
    expect(figure.locator("b")).not_to_have_text("NaN")
    handle.pause(20)

    page.reload()
    expect(figure.locator(".curve")).to_have_attribute("d", re.compile("^M[^M]+L[^M]+M[^M]+$"))
    expect(figure.locator(".gap")).to_have_count(1)
    latest = float(figure.locator("b").inner_text())
    figure.locator("svg").hover(position={"x": 1, "y": 50})
    value, step = float(figure.locator("b").inner_text()), int(figure.locator("small").inner_text().split()[1])
    assert value < latest and value in (2 * step, 2 * step - 2)
    figure.locator("svg").press("ArrowRight")
    assert value < float(figure.locator("b").inner_text()) < latest
    expect(page.locator("#shares li").first).to_contain_text("forward")

    colours = set()
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        colours.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(colours) == 2
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_a_stuck_run_stands_out_and_a_failure_stays_text(page, server, start):
    model = Other()
    start(Steered())
    trainer, handle = start(model)
    page.goto(server.url)
    page.get_by_role("combobox").select_option(label=f"Other · fit · PID {os.getpid()}")
    expect(page.locator("#module")).to_have_text("Other")
    expect(page.locator("figcaption code", has_text=MARKUP)).to_be_visible()

    model.moving.clear()
    expect(page.locator("#handler")).to_contain_text("on_before_backward")
    expect(page.locator("#stack")).to_contain_text("self.moving.wait()")
    page.get_by_role("button", name="Pause").click()
    expect(page.locator("#feedback")).to_contain_text("The request stands")
    expect(page.locator("#machines .stuck th")).to_have_text("backward")
    expect(page.locator("#machines .stuck .word")).to_have_text("ready")
    assert page.locator("#machines .open th").all_inner_texts() == trainer.snapshot()["active"]
    expect(page.locator("#stack")).not_to_contain_text("machine.py")
    page.get_by_label("Show Stepwell's own calls").check()
    expect(page.locator("#stack")).to_contain_text("machine.py")

    model.failing = True
    model.moving.set()
    expect(page.locator("#status")).to_have_text("Paused")
    expect(page.locator("#feedback")).to_be_empty()
    handle.resume()
    expect(page.locator("#exception")).to_contain_text(MARKUP)
    expect(page.locator("#machines .failed th", has_text="train_batch").first).to_be_visible()
    model.ending.set()
    with pytest.raises(Boom):
        handle.wait(20)
    expect(page.locator("#picker option:checked")).to_contain_text("ended")
    expect(page.locator("#status")).to_have_text("Failed")
    assert page.locator("#injected").count() == 0


CHILD = """
import time
from tests.models import Regressor, quiet_trainer
trainer = quiet_trainer()
trainer.on("train_batch.started", lambda _: (print(flush=True), time.sleep(300)))
trainer.fit(Regressor())
"""


def test_the_given_process_is_shown_first_even_while_it_does_not_answer(page, serve, start, pytestconfig):
    _, handle = start(Steered())
    handle.pause(20)
    environment = {**os.environ, "PYTHONPATH": str(pytestconfig.rootpath)}
    with subprocess.Popen([sys.executable, "-c", CHILD], env=environment, stdout=subprocess.PIPE) as child:
        try:
            child.stdout.readline()
            child.send_signal(signal.SIGSTOP)
            with serve(str(child.pid)) as server:
                page.goto(server.url)
                expect(page.locator("#status")).to_have_text("No answer")
                expect(page.locator("#notice")).to_contain_text(f"Process {child.pid} timed out")
                expect(page.get_by_role("button", name="Pause")).to_be_disabled()
                child.send_signal(signal.SIGCONT)
                expect(page.locator("#module")).to_have_text("Regressor")
                child.kill()
                expect(page.locator("#status")).to_have_text("Ended")
        finally:
            child.kill()
