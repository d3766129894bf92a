"""The page on a job of two real ranks."""

import os
import re
import signal
import time
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.distributed.ranks import Ranks, ddp_flags, rank
from tests.distributed.steered import joined, train
from tests.models import Boom, Regressor, loader, quiet_trainer


def test_the_rank_that_hangs_is_marked_and_any_rank_steers_all(server, page):
    with Ranks(train, 2, {}) as ranks:
        joined(2)
        page.goto(server.url)
        tiles = page.locator("#ranks a")
        expect(tiles.locator(".state")).to_have_text(["Running", "Running"])
        expect(page.locator("#verdict")).to_have_text("No rank stands out.")

        Path("hang").touch()
        expect(page.locator("#verdict")).to_have_text("Rank 1 is elsewhere while rank 0 waits for it.")
        expect(tiles.nth(0)).to_contain_text("Waits or computes")
        page.locator("#ranks a.odd").click()
        expect(page.locator("#about")).to_contain_text("rank 1")
        expect(page.locator("#stack")).to_contain_text("wait_for_the_disk")

        Path("hang").unlink()
        page.click("#pause")
        expect(tiles.locator(".state")).to_have_text(["Paused", "Paused"])
        page.click("#stop")
        page.click("#stop")
        first, second = ranks.results()
        expect(page.locator("#feedback")).to_have_text(f"Stopped at step {first[0]:,}.")
        expect(page.locator("#job")).to_be_hidden()
    assert first[0] == second[0]


class Doomed(Regressor):
    def training_step(self, batch, batch_idx):
        time.sleep(0.01)
        if rank() == 1 and os.path.exists("kill"):
            os.kill(os.getpid(), signal.SIGKILL)
        if rank() == 1 and os.path.exists("raise"):
            raise Boom("only here")
        return self.loss(batch)


def train_until_doomed(logger):
    quiet_trainer(**ddp_flags(max_epochs=-1, limit_val_batches=0, logger=logger)).fit(Doomed(), loader(600))


@pytest.mark.slow
@pytest.mark.parametrize("recorded", [True, False])
@pytest.mark.parametrize(
    ("fate", "words"), [("raise", r"Rank 1 failed.*Boom: only here"), ("kill", "Rank 1 was killed")]
)
def test_the_page_of_rank_0_names_the_rank_that_brought_the_job_down(server, page, recorded, fate, words):
    with Ranks(train_until_doomed, 2, recorded) as ranks:
        joined(2)
        page.goto(server.url)
        expect(page.locator("#ranks .state")).to_have_text(["Running", "Running"])
        expect(page.locator("#pace")).to_have_text(re.compile(r"\d"))
        Path(fate).touch()
        ranks.processes[1].join(60)
        ranks.results()
        expect(page.locator("#about")).to_contain_text("rank 0")
        expect(page.locator("#notice")).to_contain_text(re.compile(words, re.DOTALL))
