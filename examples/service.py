"""A web service that owns training jobs, and predicts with them while they train. Jobs outlive its restarts.

    python examples/service.py --port 8000

    POST /jobs/NAME               start the job, or continue it if it was stopped; the body may be {"epochs": 100}
    GET  /jobs, /jobs/NAME        status and step
    POST /jobs/NAME/pause         also /resume, /step and /stop
    GET  /jobs/NAME/metrics       one line of JSON for each batch, from the first until the job ends
    POST /jobs/NAME/predict       {"inputs": [0.5, 1.0]} gives {"outputs": [...]}: the model is learning sin(x)

It needs aiohttp. It has no accounts, so it listens on loopback only, and takes only JSON, which a page from another
site can't send.
"""

import argparse
import asyncio
import json
import math
import runpy
from contextlib import suppress
from pathlib import Path

from aiohttp import web

import stepwell as sw
from stepwell import jobs
from stepwell.remote import RemoteError

ROOT = web.AppKey("root", Path)
JOB = "/jobs/{name:[A-Za-z0-9_-]{1,64}}"
SCRIPT = Path(__file__).resolve().with_name("sine.py")

routes = web.RouteTableDef()


def finite(number):
    return number if math.isfinite(number) else None  # JSON has no NaN.


def folder_of(request):
    return request.app[ROOT] / request.match_info["name"]


def job_in(folder):
    if not (folder / "job").exists():
        raise web.HTTPNotFound(text=f"There is no job {folder.name}. POST to /jobs/{folder.name} to start it.")
    return jobs.attach((folder / "job").read_text())


async def describe(job):
    snapshot = await job.asnapshot(timeout=60)
    return {"status": await asyncio.to_thread(lambda: job.status), "step": snapshot and snapshot["global_step"]}


async def body_of(request):
    with suppress(ValueError):
        if isinstance(body := json.loads(await request.text() or "{}"), dict):
            return body
    raise web.HTTPBadRequest(text="The body must be a JSON object.")


@web.middleware
async def only_local_json(request, handler):
    if request.url.host not in ("127.0.0.1", "localhost"):
        raise web.HTTPForbidden(text="Address this service as 127.0.0.1 or localhost.")
    if request.method == "POST" and request.content_type != "application/json":
        raise web.HTTPUnsupportedMediaType(text="Send Content-Type: application/json.")
    return await handler(request)  # aiohttp answers a TimeoutError with 504.


@routes.get("/jobs")
async def list_jobs(request):
    folders = [each.parent for each in request.app[ROOT].glob("*/job")]
    return web.json_response({each.name: await describe(job_in(each)) for each in folders})


@routes.get(JOB)
async def show(request):
    return web.json_response(await describe(job_in(folder_of(request))))


@routes.post(JOB)
async def start(request):
    folder, epochs = folder_of(request), (await body_of(request)).get("epochs", 100)
    if type(epochs) is not int or epochs < -1:
        raise web.HTTPBadRequest(text="Give a whole number of epochs, or -1 for no limit.")
    if (folder / "job").exists() and job_in(folder).outcome is None:
        raise web.HTTPConflict(text=f"The job {folder.name} hasn't ended. Stop it first.")
    folder.mkdir(parents=True, exist_ok=True)
    job = jobs.launch([SCRIPT, str(epochs)], restarts=3, cwd=folder)
    (folder / "job").write_text(job.id)
    return web.json_response(await describe(job), status=201)


@routes.post(JOB + "/{command:pause|step|resume|stop}")
async def command(request):
    job, wanted = job_in(folder_of(request)), request.match_info["command"]
    if wanted == "stop":
        job.stop()
        with suppress(jobs.JobFailed):  # The status tells of it.
            await job
    else:
        await {"pause": job.apause, "step": job.astep, "resume": job.aresume}[wanted](timeout=60)
    return await show(request)


@routes.get(JOB + "/metrics")
async def metrics(request):
    events = job_in(folder_of(request)).events("train_batch.completed")
    response = web.StreamResponse(headers={"Content-Type": "application/x-ndjson"})
    with suppress(ConnectionError):
        await response.prepare(request)
        async for event in events:
            line = {"step": event["global_step"], "loss": finite(event["metrics"].get("loss", math.nan))}
            await response.write(json.dumps(line).encode() + b"\n")
    return response


def predict_with(path, inputs):
    checkpoint, model = sw.load_checkpoint(path), runpy.run_path(str(SCRIPT))["Sine"]()
    model.load_state_dict(checkpoint["state_dict"])
    outputs = model(model.layers[0].weight.new_tensor(inputs)).tolist()
    return {"outputs": [finite(each) for each in outputs], "step": checkpoint["global_step"]}


@routes.post(JOB + "/predict")
async def predict(request):
    path, inputs = folder_of(request) / "model.ckpt", (await body_of(request)).get("inputs")
    if not isinstance(inputs, list) or not all(type(each) in (int, float) and abs(each) < 1e30 for each in inputs):
        raise web.HTTPBadRequest(text='Send a list of numbers, such as {"inputs": [0.5, 1.0]}.')
    with suppress(RemoteError):  # A job that has ended has left its weights there.
        await job_in(path.parent).asave(path, timeout=60)
    if not path.exists():
        raise web.HTTPConflict(text="The job ended before it had any weights.")
    return web.json_response(await asyncio.to_thread(predict_with, path, inputs))


def make_app(root):
    app = web.Application(middlewares=[only_local_json])
    app[ROOT] = Path(root)
    app.add_routes(routes)
    return app


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--root", default="jobs", help="where the jobs keep their checkpoints")
    arguments = parser.parse_args()
    web.run_app(make_app(arguments.root), host="127.0.0.1", port=arguments.port, shutdown_timeout=1)
