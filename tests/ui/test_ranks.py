"""The page on a job of two real ranks."""

from pathlib import Path

from playwright.sync_api import expect

from tests.distributed.ranks import Ranks
from tests.distributed.steered import joined, train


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
        page.dblclick("#stop")
        first, second = ranks.results()
        expect(page.locator("#feedback")).to_have_text(f"Stopped at step {first[0]:,}.")
        expect(page.locator("#job")).to_be_hidden()
    assert first[0] == second[0]
