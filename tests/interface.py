"""The public interface as text: ``python -m tests.interface > tests/interface.txt``.

A line states one fact that a program may rely on. Each keyword argument has its own, so that a new
one changes no other line.
"""

import argparse
import contextlib
import dataclasses
import enum
import inspect
import io
import json
import tempfile
from importlib import import_module
from pathlib import Path

import numpy as np
import pandas as pd

import psfit
from psfit.cli import main
from psfit.cli.parser import build_parser
from psfit.comm.base import Traffic
from psfit.estimators.criteria import Candidate
from psfit.estimators.inference import Inference
from psfit.estimators.selection import Validation
from psfit.estimators.stability import Stability
from psfit.estimators.studies import BestSubsets
from psfit.io.on_disk import OnDisk
from psfit.solvers.bicadmm.iteration import State
from psfit.solvers.result import Step
from psfit.solvers.summary import Summary

#: Every other module is internal.
MODULES = ("psfit", "psfit.losses", "psfit.plots", "psfit.solvers", "psfit.torch")
#: Classes that users are handed, but neither import nor make.
HANDED = (BestSubsets, Candidate, Inference, Stability, State, Step, Traffic, Validation)
#: Of these, only the members named here are public.
OPAQUE = {
    "Loss": {"classifies", "derivatives", "link"},
    "Huber": {"delta"},
    "NegativeBinomial": {"dispersion"},
    "Quantile": {"quantile"},
    "Tweedie": {"power"},
    "OnDisk": {"shape"},
    "Summary": set(),
}
#: Members without an underscore that only psfit's own layers use.
INTERNAL = {
    "ColumnSplitProblem": {"aggregative", "standardised"},
    "ConsensusProblem": {"agreed_sparsity", "evaluate", "model", "slope", "smooth"},
    "QuadraticProblem": {"scaled"},
    "CoupledProblem": {"model"},
    "Result": {"bound_by"},
}
# Users call `psfit.solve`, which makes the communicator and the driver that this method needs.
_OF_EVERY_SOLVER = {"solve"}

_X = pd.DataFrame(np.random.default_rng(0).standard_normal((24, 3)), columns=["a", "b", "c"])


def of_module(name):
    module = import_module(name)
    for short in module.__all__:
        value, label = getattr(module, short), f"{name}.{short}"
        if inspect.ismodule(value):
            yield f"{label}: module"
        elif isinstance(value, enum.EnumType):
            yield from (f"{label}.{member.name} = {member.value!r}" for member in value)
        elif value is psfit.solvers.Result:
            yield from _members(label, value)
        elif inspect.isclass(value):
            yield from _call(label, value)
            yield from _members(label, value, _instance(value))
        else:
            yield from _call(label, value)


def of_results():
    X, y = _X, _X["a"]
    model = psfit.SparseRegressor(1).fit(X, y)
    path = psfit.fit_path(model, X, y)
    yield from _members("Path", type(path), path)
    for kind in (*HANDED, OnDisk, Summary):
        yield from _members(kind.__name__, kind)
    for name in ("timings", "energy"):
        yield from (f"Result.{name}[{key!r}]" for key in getattr(model.result_, name))


def of_command():
    parser = build_parser()
    (commands,) = (x for x in parser._actions if isinstance(x, argparse._SubParsersAction))
    yield from _flags("psfit", parser)
    for name, command in commands.choices.items():
        yield from _flags(f"psfit {name}", command)
    with tempfile.TemporaryDirectory() as folder:
        _X.to_csv(data := Path(folder) / "data.csv", index=False)
        choosing = "--l2", "0", "--criterion", "bic", "--stability", "2", "--profile"
        choosing += "--n-best", "2", "--infer", "--splits", "1"
        for name, options in {"fit": choosing, "path": ("-k", "1")}.items():
            with contextlib.redirect_stdout(io.StringIO()) as out:
                main([name, str(data), "--target", "a", "--json", *options])
            printed = json.loads(out.getvalue())
            keys = printed[-1] if name == "path" else printed
            yield from (f"psfit {name} --json prints {key!r}" for key in keys)


def describe(part):
    """The sorted lines of one of `PARTS`."""
    others = {"results": of_results, "command": of_command}
    return sorted(set(others[part]() if part in others else of_module(part)))


PARTS = (*MODULES, "results", "command")


def _call(label, function):
    """Without annotations, whose spelling differs between versions of Python."""
    parameters = [
        each.replace(annotation=each.empty)
        for each in inspect.signature(function).parameters.values()
        if each.name not in ("self", "cls")
    ]
    keywords = [each for each in parameters if each.kind == each.KEYWORD_ONLY]
    yield f"{label}({', '.join(str(each) for each in parameters if each not in keywords)})"
    yield from (f"{label}(*, {each})" for each in keywords)


def _members(label, kind, instance=None):
    """Those that psfit's own classes define, apart from the constructor's arguments."""
    own = [base for base in kind.__mro__ if base.__module__.startswith("psfit.")]
    names = {name for base in own for name in (*vars(base), *inspect.get_annotations(base))}
    names |= set(getattr(instance, "__dict__", ()))
    names -= INTERNAL.get(kind.__name__, set())
    if label.startswith("psfit.solvers."):
        names -= _OF_EVERY_SOLVER
    if label.startswith("psfit.") and kind is not psfit.solvers.Result:
        made = dataclasses.is_dataclass(kind) or hasattr(kind, "get_params")
        names -= set(inspect.signature(kind).parameters if made else ())
    for name in names & OPAQUE.get(kind.__name__, names):
        # scikit-learn puts its set_fit_request and the like into each subclass.
        if name.startswith("_") or name.endswith("_request"):
            continue
        if inspect.isroutine(member := getattr(kind, name, None)):
            yield from _call(f"{label}.{name}", member)
        else:
            yield f"{label}.{name}"


def _instance(kind):
    """One that has all its attributes, if the class does not declare them."""
    if kind in psfit.problems.losses.ADJUSTABLE.values():
        return kind()
    if not hasattr(kind, "fit"):
        return None
    name, y = kind.__name__, _X["a"] + _X["b"]
    if "Classifier" in name:
        y = y > 0
    elif "Cox" in name:
        y = np.column_stack([np.exp(y), np.ones(len(y))])
    return (kind(ks=1, l2s=1.0, cv=2) if name.endswith("CV") else kind(1, l2=1.0)).fit(_X, y)


def _flags(label, parser):
    places = [x for x in parser._actions if not x.option_strings]
    yield " ".join([label, *(x.metavar + " ..." * (x.nargs == "+") for x in places)])
    for action in parser._actions:
        for flag in action.option_strings:
            takes = {0: "", "+": " VALUE ..."}.get(action.nargs, " VALUE")
            has_default = takes and action.default not in (None, [])
            yield f"{label} {flag}{takes}" + f", by default {action.default}" * bool(has_default)
            yield from (f"{label} {flag} {choice}" for choice in action.choices or ())


if __name__ == "__main__":
    print("\n\n".join("\n".join([f"[{part}]", *describe(part)]) for part in PARTS))
