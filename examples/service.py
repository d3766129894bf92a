"""A web service that trains models in its own process, and predicts with them while they train.

    python examples/service.py --port 8000

    POST /jobs/NAME               start the job, or continue it if it was stopped; the body may be {"epochs": 100}
    GET  /jobs, /jobs/NAME        status, epoch and step
    POST /jobs/NAME/pause         also /resume, /step and /stop
    GET  /jobs/NAME/metrics       one line of JSON for each batch, until the job ends
    POST /jobs/NAME/predict       {"inputs": [0.5, 1.0]} gives {"outputs": [...]}: the model is learning sin(x)

It needs aiohttp. It has no accounts, so it listens on loopback only, and takes only JSON, which a page from another
site can't send.
"""

import argparse
import asyncio
import json
import math
from contextlib import suppress
from pathlib import Path

import torch
from aiohttp import web
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import stepwell as sw
from stepwell.control import RunEnded

JOBS = web.AppKey("jobs", dict)
ROOT = web.AppKey("root", Path)
JOB = "/jobs/{name:[A-Za-z0-9_-]{1,64}}"
PATIENCE_SECONDS = 30

routes = web.RouteTableDef()


class Sine(sw.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 1))

    def forward(self, inputs):
        return self.layers(inputs[:, None])[:, 0]

    def training_step(self, batch, batch_idx):
        loss = nn.functional.mse_loss(self(batch[0]), batch[1])
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.02)

    def train_dataloader(self):
        inputs = torch.linspace(-3, 3, 512)
        # A generator of its own, since all the jobs of a process share torch's.
        order = torch.Generator().manual_seed(0)
        return DataLoader(TensorDataset(inputs, inputs.sin()), batch_size=32, shuffle=True, generator=order)


def predict_with(trainer, inputs):
    with torch.no_grad():
        outputs = trainer.module.eval()(torch.tensor(inputs, dtype=torch.float32, device=trainer.module.device))
    return {"outputs": [finite(each) for each in outputs.tolist()], "step": trainer.global_step}


def finite(number):
    return number if math.isfinite(number) else None  # JSON has no NaN.


def describe(run):
    snapshot = run.trainer.snapshot()
    return {"status": run.status, "epoch": snapshot["epoch"], "step": snapshot["global_step"]}


def job_of(request):
    name = request.match_info["name"]
    if name not in request.app[JOBS]:
        raise web.HTTPNotFound(text=f"There is no job {name}. POST to /jobs/{name} to start it.")
    return request.app[JOBS][name]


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
    return await handler(request)


@routes.get("/jobs")
async def list_jobs(request):
    return web.json_response({name: describe(run) for name, run in request.app[JOBS].items()})


@routes.get(JOB)
async def show(request):
    return web.json_response(describe(job_of(request)))


@routes.post(JOB)
async def start(request):
    name, jobs = request.match_info["name"], request.app[JOBS]
    epochs = (await body_of(request)).get("epochs", 100)
    if name in jobs and jobs[name].status in ("running", "paused"):
        raise web.HTTPConflict(text=f"The job {name} is {jobs[name].status}. Stop it first.")
    try:
        trainer = sw.Trainer(
            max_epochs=epochs,
            default_root_dir=request.app[ROOT] / name,
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
    except sw.MisconfigurationException as error:
        raise web.HTTPBadRequest(text=str(error)) from None
    jobs[name] = trainer.start(Sine(), ckpt_path="auto")
    return web.json_response(describe(jobs[name]), status=201)


@routes.post(JOB + "/{command:pause|step|resume|stop}")
async def command(request):
    run, wanted = job_of(request), request.match_info["command"]
    try:
        if wanted == "pause":
            await run.apause(timeout=PATIENCE_SECONDS)
        elif wanted == "step":
            await run.astep(timeout=PATIENCE_SECONDS)
        elif wanted == "resume":
            run.resume()
        else:
            await stop(run)
    except TimeoutError as error:
        raise web.HTTPGatewayTimeout(text=str(error)) from None
    return web.json_response(describe(run))


@routes.get(JOB + "/metrics")
async def metrics(request):
    response = web.StreamResponse(headers={"Content-Type": "application/x-ndjson"})
    with job_of(request).events("train_batch.completed") as events, suppress(ConnectionError):
        await response.prepare(request)
        async for event in events:
            line = {"step": event["global_step"], "loss": finite(event["metrics"]["loss"]), "missed": event["missed"]}
            await response.write(json.dumps(line).encode() + b"\n")
    return response


@routes.post(JOB + "/predict")
async def predict(request):
    run, inputs = job_of(request), (await body_of(request)).get("inputs")
    if not isinstance(inputs, list) or not all(type(each) in (int, float) and abs(each) < 1e30 for each in inputs):
        raise web.HTTPBadRequest(text='Send a list of numbers, such as {"inputs": [0.5, 1.0]}.')
    try:
        # Between two batches, so never with weights that are half updated.
        answer = await asyncio.wrap_future(run.call(lambda trainer: predict_with(trainer, inputs)))
    except RunEnded:
        await ended(run)
        answer = predict_with(run.trainer, inputs)
    return web.json_response(answer)


async def ended(run):
    with suppress(Exception):  # The status tells of a failure.
        await run


async def stop(run):
    run.stop()
    await ended(run)


async def stop_all(app):
    await asyncio.gather(*map(stop, app[JOBS].values()))


def make_app(root):
    app = web.Application(middlewares=[only_local_json])
    app[JOBS], app[ROOT] = {}, Path(root)
    app.add_routes(routes)
    app.on_shutdown.append(stop_all)
    return app


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--root", default="jobs", help="where the jobs keep their checkpoints")
    arguments = parser.parse_args()
    web.run_app(make_app(arguments.root), host="127.0.0.1", port=arguments.port)


if __name__ == "__main__":
    main()
