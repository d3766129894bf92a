"""Running a script or a module in this process, as `python` would have."""

from __future__ import annotations

import builtins
import os
import pkgutil
import runpy
import sys
import types
from dataclasses import dataclass
from importlib.machinery import SourceFileLoader

from stepwell_runtime.api import MisconfigurationException


@dataclass(frozen=True)
class Command:
    """What follows `python` on a command line."""

    #: A path, or the name of a module.
    target: str
    is_module: bool = False
    arguments: tuple[str, ...] = ()

    def check(self) -> None:
        if not (self.is_module or os.path.exists(self.target)):
            raise MisconfigurationException(f"There is no file {self.target!r}. Give a script, or -m and a module.")


def run(command: Command) -> None:
    """Raises what the script raises. It takes the place of `__main__` for good, so the process must end afterwards."""
    main = types.ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    sys.modules["__main__"] = main
    if "__mp_main__" in sys.modules:  # multiprocessing's name for it, by which workers' results are unpickled.
        sys.modules["__mp_main__"] = main
    sys.argv[:] = ["-m" if command.is_module else command.target, *command.arguments]
    path = os.path.join(os.getcwd(), command.target)
    is_package = not command.is_module and pkgutil.get_importer(path) is not None  # A folder or a zip file.
    first = os.getcwd() if command.is_module else path if is_package else os.path.dirname(os.path.realpath(path))
    if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
        sys.path[0] = first
    elif is_package:
        sys.path.insert(0, first)
    try:
        if command.is_module or is_package:
            # The interpreter calls this very function. The public ones would put another `__main__` back afterwards.
            name = "__main__" if is_package else command.target
            runpy._run_module_as_main(name, alter_argv=command.is_module)  # type: ignore[attr-defined]
        else:
            loader = SourceFileLoader("__main__", path)
            vars(main).update(__file__=path, __cached__=None, __loader__=loader)
            exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(main))
    except SystemExit:
        raise
    except BaseException as error:
        _report_from(error.__traceback__ and error.__traceback__.tb_next)
        raise


def _report_from(frames: types.TracebackType | None) -> None:
    """Has the interpreter's report of the exception begin with the script's own frame."""
    hook = sys.excepthook

    def report(kind: type[BaseException], error: BaseException, _: object) -> None:
        sys.excepthook, sys.last_traceback = hook, frames
        hook(kind, error.with_traceback(frames), frames)

    sys.excepthook = report
