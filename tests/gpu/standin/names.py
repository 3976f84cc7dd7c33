"""Checking the names and keywords that the stand-in has recorded against the installed CuPy."""

import inspect
import re
from functools import cache
from importlib import import_module


def require_in_cupy(uses):
    for use in uses:
        _check(*use)


@cache
def _check(path, n_positional, keywords):
    for module in ("cupy.cuda.nccl", "cupyx.scipy.sparse"):
        import_module(module)
    top, *names = path.split(".")
    owner, target = None, import_module(top)
    for name in names:
        if not hasattr(target, name):
            assert _set_on_instances(target, name), f"CuPy has no {path}"
            return
        owner, target = target, getattr(target, name)
    if n_positional is not None:
        arguments = [None] * (n_positional + isinstance(owner, type))
        try:
            _signature(target).bind(*arguments, **dict.fromkeys(keywords))
        except TypeError as error:
            raise AssertionError(f"{path}: {error}") from None


def _set_on_instances(kind, name):
    own = [base for base in getattr(kind, "__mro__", ()) if base.__module__.startswith("cupyx")]
    return any(f"self.{name} = " in inspect.getsource(base) for base in own)


def _signature(target):
    if type(target).__name__ == "ufunc":
        operands = "".join(f"x{index}, " for index in range(target.nin))
        return inspect.signature(eval(f"lambda {operands}/, out=None, dtype=None: None"))
    try:
        return inspect.signature(target)
    except ValueError:
        # Cython puts the signature, with C types, at the head of the docstring.
        listed = re.match(r"[\w.]+\((.*?)\)(\s*->.*)?$", target.__doc__.splitlines()[0]).group(1)
        parts = (re.sub(r"\(.*?\)", "", listed)).split(",")
        parts = [part.partition("=") for part in parts if part.strip()]
        plain = [name.split(":")[0].split()[-1] + "=None" * bool(sign) for name, sign, _ in parts]
        return inspect.signature(eval(f"lambda {', '.join(plain)}: None"))
