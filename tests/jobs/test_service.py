import asyncio
import json
import math
import runpy
from pathlib import Path

import pytest
from aiohttp.test_utils import TestClient, TestServer

service = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "service.py"))


def served(scenario):
    async def main():
        async with TestClient(TestServer(service["make_app"]("jobs"), host="127.0.0.1")) as client:

            async def post(path, **body):
                response = await client.post(f"/jobs/{path}", json=body)
                assert response.ok, await response.text()
                return await response.json()

            return await scenario(client, post)

    return asyncio.run(main())


@pytest.mark.slow
def test_a_job_is_paused_stepped_asked_stopped_and_continued():
    async def scenario(client, post):
        await post("a", epochs=-1)
        at = await post("a/pause")
        assert at["status"] == "paused"
        stream = await client.get("/jobs/a/metrics")
        for step in range(at["step"]):
            assert json.loads(await stream.content.readline())["step"] == step + 1
        before = await post("a/predict", inputs=[1.0])
        assert (await post("a/step"))["step"] == json.loads(await stream.content.readline())["step"] == at["step"] + 1
        assert (await post("a/predict", inputs=[1.0]))["outputs"] != before["outputs"]
        assert (await post("a/resume"))["status"] == "running"
        while json.loads(await stream.content.readline())["step"] < 300:
            pass
        assert (await post("a/predict", inputs=[-1, 1]))["outputs"] == pytest.approx([-0.84, math.sin(1)], abs=0.3)
        stopped = await post("a/stop")
        assert stopped["status"] == "stopped"
        last = json.loads((await stream.read()).splitlines()[-1])["step"]
        assert (await post("a/predict", inputs=[0]))["step"] == last
        await post("a", epochs=-1)
        await post("a/pause")
        continued = await post("a/step")
        assert continued["step"] > last
        return continued

    async def after_a_restart(client, post):
        return await (await client.get("/jobs")).json()

    assert {"a": served(scenario)} == served(after_a_restart)


def test_bad_requests_are_refused_and_harm_no_job():
    async def scenario(client, post):
        await post("a", epochs=-1)
        await post("a/pause")
        for path, options, status in (
            ("a", {"json": {}}, 409),
            ("b", {"json": {"epochs": "many"}}, 400),
            ("b", {"json": [1]}, 400),
            ("b/pause", {"json": {}}, 404),
            ("b.c", {"json": {}}, 404),
            ("a/predict", {"json": {"inputs": ["one"]}}, 400),
            ("a/stop", {"data": "text"}, 415),
            ("a/stop", {"json": {}, "headers": {"Host": "other.invalid"}}, 403),
        ):
            assert (await client.post(f"/jobs/{path}", **options)).status == status, path
        assert (await (await client.get("/jobs/a")).json())["status"] == "paused"

    served(scenario)
