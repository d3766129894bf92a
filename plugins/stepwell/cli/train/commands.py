"""`stepwell fit`, `validate`, `test` and `predict`. What needs torch is imported once the words have been read."""

from __future__ import annotations

import argparse
import os
import sys
from functools import partial
from importlib.util import find_spec
from typing import Any

from stepwell_runtime.api import MisconfigurationException

_ABOUT = {
    "fit": "train the model of a config file, or continue its run",
    "validate": "validate that run's best checkpoint",
    "test": "test that run's best checkpoint",
    "predict": "save the predictions of that run's best checkpoint",
}
_HELP = """\
usage: stepwell {command} --config FILE [--config FILE ...] [--KEY VALUE ...]

{about}

Files and options are laid over each other, from left to right.

  -c, --config FILE       a YAML file with any of the keys below
  --print_config          print the resolved config and end; =skip_null leaves out what isn't set
  --model module.Class    the model, and with --model.NAME VALUE its arguments
  --data module.Class     the data module, and --data.NAME VALUE
  --trainer.FLAG VALUE    a flag of the Trainer, such as --trainer.max_epochs 10
  --trainer.callbacks+ C  add a callback; then --trainer.callbacks.NAME VALUE. So too logger and plugins
  --optimizer Class       in place of the model's configure_optimizers, and --optimizer.NAME VALUE
  --lr_scheduler Class    with its arguments, and interval, frequency and monitor
  --seed_everything N     0 by default; false leaves the generators alone
  --ckpt_path PATH        by default, fit continues this config's run, and the others take its best checkpoint
  --weights_only false    let the checkpoint run code as it's loaded
  --verbose false         validate and test print no table
  --predictions FILE      where predict saves; with --return_predictions false, it saves nothing
  --model.help            list a class's arguments; so too trainer, data, trainer.callbacks and the others"""


def add_parser(subparsers: Any) -> None:
    for command, about in _ABOUT.items():
        # No word is an option to argparse: which there are depends on the classes in the config.
        parser = subparsers.add_parser(command, help=about, add_help=False, prefix_chars="\0")
        parser.add_argument("words", nargs=argparse.REMAINDER)
        parser.set_defaults(run=partial(_run, command))


def _run(command: str, args: argparse.Namespace) -> int:
    from stepwell.cli.train import layers

    request = layers.read(command, args.words)
    if request.help == "" or not args.words:
        print(_HELP.format(command=command, about=f"{_ABOUT[command].capitalize()}."))
        return 0 if args.words else 2
    if find_spec("jsonargparse") is None:
        raise MisconfigurationException(f"{command} needs jsonargparse. Install it with: pip install 'stepwell[cli]'")
    if request.help is None and not request.print_config and not layers.plain(request.settings.get("model")):
        raise MisconfigurationException("No model was given. Add 'model:' to the config, or give --model module.Class.")
    from stepwell.cli.train import running

    sys.path.insert(0, here := os.getcwd())
    try:
        running.carry_out(command, request)
    except BaseException as error:
        # By this, a process that has started other ranks knows as it exits that they are not to be waited for.
        if "stepwell.distributed.launching.launch" in sys.modules:
            sys.last_value = error
        raise
    finally:
        sys.path.remove(here)
    return 0
