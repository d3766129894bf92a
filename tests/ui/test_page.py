"""The page in real Chromium, served by a real `stepwell ui`, on runs that train in this process."""

import math
import os
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from playwright.sync_api import expect

import stepwell as sw
from stepwell.remote import RemoteError, ask, live_runs
from tests.history.runs import build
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

    def start(model, **flags):
        flags = {"max_epochs": -1, "limit_val_batches": 0, "enable_checkpointing": False, "watchdog": False, **flags}
        trainer = quiet_trainer(**flags)
        started.append((model, trainer.start(model, loader(50))))
        return trainer, started[-1][1]

    yield start
    for model, handle in started:
        model.moving.set()
        model.ending.set()
        handle.stop()
        if not model.failing:
            handle.wait(20)


def pick(page, text, menu="#picker"):
    page.locator(menu).select_option(page.locator(f"{menu} option", has_text=text).get_attribute("value"))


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

    for text, where, answer in (("fast", "#error", "is not a learning rate"), ("2e-2", "#feedback", "is now 0.02")):
        page.get_by_label("New learning rate").fill(text)
        page.keyboard.press("Enter")
        expect(page.locator(where)).to_contain_text(answer)
    assert trainer.optimizers[0].param_groups[0]["lr"] == 0.02
    expect(page.locator("#changes")).to_contain_text("0.02")

    page.get_by_role("button", name="Save").press("Enter")
    expect(feedback).to_contain_text("Saved ")
    assert sw.load_checkpoint(feedback.inner_text().removeprefix("Saved "))["global_step"] == step + 1

    page.get_by_role("button", name="Step").click(click_count=3)
    expect(feedback).to_have_text(f"Stepped, and paused at step {step + 4}.")

    page.get_by_role("button", name="Resume").press("Enter")
    expect(page.locator("#status")).to_have_text("Running")
    page.dblclick("#stop")
    expect(page.locator("#warning")).to_contain_text("stopping it saves nothing")
    expect(page.locator("#stop")).to_have_text("Confirm stop")
    page.keyboard.press("Escape")
    page.get_by_role("button", name="Stop").press("Enter")
    expect(page.get_by_role("button", name="Confirm stop")).to_be_focused()
    assert handle.status == "running"
    page.keyboard.press("Enter")
    expect(page.locator("#status")).to_have_text("Stopped")
    assert handle.status == "stopped"
    expect(page.get_by_role("button", name="Save")).to_be_disabled()

    server.kill()
    expect(page.locator("#notice")).to_contain_text("lost its server")


def test_curves_have_gaps_and_values_and_outlast_a_reload(page, server, start):
    model = Steered()
    _, handle = start(model)
    page.goto(server.url)
    figure = page.locator("figure", has_text="double")
    expect(figure.locator(".curve")).to_have_attribute("d", re.compile("H.*H"))
    model.poisoned = True
    expect(figure.locator("b")).to_have_text("NaN")
    model.poisoned = False
    expect(figure.locator("b")).not_to_have_text("NaN")
    handle.pause(20)

    page.reload()
    expect(figure.locator(".curve")).to_have_attribute("d", re.compile("^M[^M]+H[^M]+M[^M]+$"))
    expect(figure.locator(".gap")).to_have_count(1)
    latest = float(figure.locator("b").inner_text())
    figure.locator("svg").hover(position={"x": 1, "y": 50})
    value, step = float(figure.locator("b").inner_text()), int(figure.locator("> small").inner_text().split()[1])
    assert value < latest and value in (2 * step, 2 * step + 2)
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
    pick(page, "Other")
    expect(page.locator("#module")).to_have_text("Other")
    expect(page.locator("figcaption code", has_text=MARKUP)).to_be_visible()

    model.moving.clear()
    expect(page.locator("#handler")).to_contain_text("on_before_backward")
    expect(page.locator("#stack")).to_contain_text("self.moving.wait()")
    page.get_by_role("button", name="Pause").click()
    expect(page.locator("#feedback")).to_contain_text("The request stands")
    expect(page.locator("#machines .stuck th")).to_have_text("backward")
    expect(page.locator("#machines .stuck .word")).to_have_text("ready")
    expect(page.locator("#notice")).to_contain_text("in on_before_backward:  self.moving.wait()")
    assert page.locator("#machines .open th").all_inner_texts() == trainer.snapshot()["active"]
    expect(page.locator("#stack")).not_to_contain_text("machine.py")
    page.get_by_label("Show Stepwell's own calls").check()
    expect(page.locator("#stack")).to_contain_text("machine.py")

    model.failing = True
    model.moving.set()
    expect(page.locator("#status")).to_have_text("Paused")
    expect(page.locator("#feedback")).to_contain_text("Paused at step")
    handle.resume()
    expect(page.locator("#exception")).to_contain_text(MARKUP)
    expect(page.locator("#machines .failed th", has_text="train_batch").first).to_be_visible()
    model.ending.set()
    with pytest.raises(Boom):
        handle.wait(20)
    expect(page.locator("#picker option:checked")).to_contain_text("failed")
    expect(page.locator("#status")).to_have_text("Failed")
    expect(page.locator("#notice-line")).to_contain_text("in training_step:  raise Boom(MARKUP)")
    assert page.locator("#injected").count() == 0


def test_a_command_goes_to_the_chosen_run_and_to_no_other(page, server, start):
    start(Steered(), default_root_dir="first")
    start(Other(), default_root_dir="second")
    page.goto(server.url)
    expect(page.locator("#picker option")).to_contain_text(["Steered", "Other"])
    held = []
    page.route("**/api/state*", lambda route: held.append(route))
    pick(page, "Other")
    page.click("#save")
    expect(page.locator("#feedback")).to_contain_text(f"Saved {os.path.abspath('second')}")
    assert page.inner_text("#module") == "Steered" and not os.path.exists("first")
    for route in held:
        route.abort()
    page.unroute("**/api/state*")

    page.goto(f"{server.url}#1-000000")
    page.reload()
    expect(page.locator("#notice")).to_contain_text("is gone")
    expect(page.locator("#save")).to_be_hidden()


@pytest.mark.slow
def test_what_is_asked_during_a_long_batch_is_followed_to_its_end(page, server, start):
    trainer, _ = start(model := Steered())

    @trainer.on("checkpoint.started")
    def fill_the_disk(event):
        raise OSError("no space left")

    page.goto(server.url)
    model.moving.clear()
    expect(page.locator("#stack")).to_contain_text("self.moving.wait()")
    for button in ("#save", "#pause"):
        page.click(button)
        expect(page.locator("#feedback")).to_contain_text("The request stands")
    page.click("#stop")
    page.click("#stop")
    expect(page.locator("#status")).to_have_text("Stopping")
    expect(page.locator("#pause")).to_be_disabled()
    with pytest.raises(RemoteError, match="is stopping"):
        ask(live_runs()[0], "resume", 20)
    model.moving.set()
    expect(page.locator("#status")).to_have_text("Stopped")
    expect(page.locator("#error")).to_contain_text("no space left")
    expect(page.locator("#feedback")).to_have_text(f"Stopped at step {trainer.global_step}.")


@pytest.mark.slow
def test_the_page_has_a_fit_from_its_start_to_its_end_and_goes_on_to_the_test(page, serve, start):
    class Tested(Steered):
        def test_step(self, batch, batch_idx):
            self.moving.wait(None if batch_idx == 2 else 0)

    model = Tested()
    trainer, handle = start(model, max_epochs=1, logger=True, log_every_n_steps=1)
    while trainer.global_step < 3:
        handle.step(timeout=20)
    with serve() as server:
        page.goto(server.url)
        figure = page.locator("figure", has_text="double")
        figure.locator("svg").press("Home")
        expect(figure.locator("svg")).to_have_attribute("aria-valuetext", "0 at step 0")
        page.click("#pause")
        expect(page.locator("#left")).to_have_text(re.compile(r"\d"))
        expect(page.locator("#status")).to_have_text("Finished")
        expect(figure.locator("b")).to_have_text("98")
        expect(figure.locator(".mark title")).to_contain_text(["command at step"])
        expect(page.locator("#progress")).to_have_attribute("style", "width: 100%;")

        model.moving.clear()
        testing = threading.Thread(target=trainer.test, args=(model, loader(5)), kwargs={"verbose": False})
        testing.start()
        expect(page.locator("dd:has(#batch)")).to_have_text("2 of 5")
        expect(page.locator("#epoch")).to_be_hidden()
        expect(page.locator("#machines tr", has_text="fetch").locator("td").nth(1)).to_have_text("3")
        model.moving.set()
        testing.join()


def test_ended_runs_are_explained_and_compared_and_their_text_stays_text(page, serve):
    long = "a/very/long/name/that/differs/from/the/next/only/at/its/end/"

    class Tuned(Regressor):
        def __init__(self, rate, label):
            super().__init__()
            self.save_hyperparameters()

        def training_step(self, batch, batch_idx):
            self.log_dict({f"{long}1": 1 + 1e-5 * self.global_step, f"{long}2": self.hparams.rate, MARKUP: 1.0})
            if self.hparams.rate > 1 and self.global_step == 5:
                raise Boom(MARKUP)
            return self.loss(batch)

    flags = {"logger": True, "log_every_n_steps": 1, "default_root_dir": "runs", "enable_checkpointing": False}
    quiet_trainer(**flags).fit(Tuned(0.5, "plain"))
    with pytest.raises(Boom):
        quiet_trainer(**flags).fit(Tuned(2.0, MARKUP))
    Path("runs/run-0badf11e.history").write_text(MARKUP)
    with serve("--dir", "runs") as server:
        page.goto(server.url)
        expect(page.locator("#problems")).to_contain_text("run-0badf11e.history")
        expect(page.locator("#notice-title")).to_have_text("The run failed at step 5.")
        expect(page.locator("#notice-line")).to_contain_text("raise Boom(MARKUP)")
        expect(page.locator("#exception")).to_contain_text(MARKUP)
        expect(page.locator("#save")).to_be_disabled()
        pick(page, "version_0", "#compare")
        expect(page.locator("figure", has_text=f"{long}2").locator("b")).to_have_text(["2", "0.5"])
        page.reload()
        expect(page.locator("#settings tr", has_text="hparams.label").locator("td")).to_have_text([MARKUP, "plain"])
        labels = page.locator("figure", has_text=f"{long}1").locator("text").all_text_contents()
        assert {"1.00002", "1.00004"} <= set(labels) and len(set(labels)) == len(labels)
        page.set_viewport_size({"width": 360, "height": 700})
        assert page.locator("figcaption code").evaluate_all("all => all.every((x) => x.scrollWidth <= x.clientWidth)")
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        assert page.locator("#injected").count() == 0


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Epoch")
def test_a_healed_runs_incident_and_rewind_are_marked(page, serve):
    trainer, module = build(flags={"heal": True}, fault="nan", at=7)
    trainer.on("rewound", lambda _: setattr(module, "fault", None))
    trainer.fit(module)
    with serve() as server:
        page.goto(server.url)
        figure = page.locator("figure", has_text="loss of each batch")
        expect(figure.locator(".mark[data-kind=incident] title").last).to_contain_text("step 7: The loss was nan")
        expect(figure.locator(".mark[data-kind=rewound]")).to_have_count(1)
        expect(page.locator("#picker option:checked")).to_have_text(re.compile("version_0 · finished$"))


CHILD = """
import time
from stepwell.remote import RemoteError, ask, live_runs
from tests.models import Regressor, quiet_trainer
trainer = quiet_trainer()
trainer.on("train_batch.started", lambda _: (print(flush=True), time.sleep(300)))
trainer.fit(Regressor())
"""


def test_the_given_process_is_shown_first_even_while_it_does_not_answer(page, serve, start, pytestconfig):
    _, handle = start(Steered())
    handle.pause(20)
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(pytestconfig.rootpath), *sys.path])}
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
                child.wait()
                expect(page.locator("#status")).to_have_text("Killed")
        finally:
            child.kill()
