"""A fitted model, and its JSON file. docs/formats.md describes the fields."""

import hashlib
import json
import os
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from psfit.comm.base import Traffic
from psfit.io.atomic import write_text
from psfit.io.baseline import Baseline
from psfit.io.encoding import Encoding, Origin
from psfit.io.versions import header_of, require_version
from psfit.kernels.arrays import Floats, Indices
from psfit.kernels.memory import require_room
from psfit.problems.losses import LOSSES
from psfit.problems.losses.classification import likeliest, probabilities
from psfit.problems.losses.ordinal import log_probabilities
from psfit.solvers.result import Result, Status

FORMAT = "psfit-model"
VERSION = 5
#: The settings that came with version 5, and their defaults, at which they are not stored.
LATER_SETTINGS = {
    "constraints": None,
    "group_limits": None,
    "shared_support": True,
    "unpenalized": None,
    "interactions": False,
}
_LATER_LOSSES = ("quantile", "tweedie", "negative_binomial", "ordinal")


@dataclass(frozen=True, eq=False, kw_only=True)
class Model:
    """What is needed to predict from raw columns, and how it was fitted."""

    loss: str
    #: "log" if a prediction is the exponential of the score, and else "identity".
    link: str
    encoding: Encoding
    #: Ascending columns of the design matrix that are in the model.
    chosen: Indices
    #: A classifier's labels. Of two, a positive score predicts the second; more have a score each.
    #: Under the ordinal loss they share one, and run from the lowest to the highest.
    classes: np.ndarray | None
    target: str | None
    #: The names of the outputs or labels if y was a matrix, and of the offset if there was one.
    outputs: list[str] | None
    offset: str | None
    #: The estimator's arguments, as JSON values.
    settings: dict[str, Any]
    result: Result
    #: False in a model from before dates and durations were counted in days.
    in_days: bool = True
    #: A Cox model's.
    baseline: Baseline | None = None

    def needed_origin(self) -> Origin:
        """The encoding's origin, without what it says of the columns that are not used."""
        encoding, origin = self.encoding, self.encoding.origin
        used = dict.fromkeys(map(encoding.input_name, encoding.sources[self.chosen].tolist()))
        return replace(
            origin,
            fills={x: origin.fills[x] for x in used if x in origin.fills},
            alleles={x: origin.alleles[x] for x in used if x in origin.alleles},
            units={x: u for x, u in origin.units.items() if x in used or x not in encoding.inputs},
        )

    def mean(self, eta: Floats) -> Floats:
        """A regression's prediction, given the score."""
        return np.exp(np.minimum(eta, 700.0)) if self.link == "log" else eta

    def labels(self, eta: Floats) -> np.ndarray:
        """A classifier's prediction: a class, or a 0 or 1 for each of several labels."""
        assert self.classes is not None
        if self.outputs is not None:
            return (eta > 0).astype(np.intp)
        return self.classes[self.positions(eta)]

    def positions(self, eta: Floats) -> Indices:
        """Of each row's likeliest class."""
        with np.errstate(invalid="ignore"):  # in a row that is dropped
            return likeliest(self.log_probabilities(eta) if self.loss == "ordinal" else eta)

    @property
    def parameters(self) -> dict[str, Any]:
        """The "thresholds" as a list, or the "dispersion", if the loss has either."""
        if (values := self.result.parameters) is None or self.loss not in LOSSES:
            return {}
        own = values.tolist() if self.classes is not None else values.item()
        return {str(LOSSES[self.loss].parameter_name): own}

    def log_probabilities(self, eta: Floats) -> Floats:
        """Of each class or label, as columns."""
        if self.loss == "ordinal":
            return log_probabilities(eta, np.asarray(self.result.parameters))
        return probabilities(eta, log=True) if self.outputs is None else -np.logaddexp(0, -eta)


def write_model(model: Model, path: str | os.PathLike[str]) -> None:
    """Write the model atomically."""
    encoding, result, classes = model.encoding, model.result, model.classes
    inputs = None
    if encoding.names is not None:
        inputs = [
            {"name": name}
            | ({"levels": encoding.levels[index]} if index in encoding.levels else {})
            for index, name in enumerate(encoding.names)
        ]
    origin = asdict(model.needed_origin())
    # Earlier releases can open a model that has none of the later settings.
    version = 4 if model.settings.keys().isdisjoint(LATER_SETTINGS) else VERSION
    version = VERSION if model.loss in _LATER_LOSSES else version
    document = {
        **header_of(FORMAT, version),
        "loss": model.loss,
        "link": model.link,
        "target": model.target,
        "outputs": model.outputs,
        "offset": model.offset,
        "classes": None
        if classes is None
        else {"values": classes.tolist(), "dtype": classes.dtype.str},
        "intercept": result.intercept.tolist(),
        **model.parameters,
        "features": [
            {
                "column": column,
                "name": encoding.name_of(column),
                "coef": result.coef[column].tolist(),
            }
            for column in model.chosen.tolist()
        ],
        "result": summary(result) | {"warnings": result.warnings},
        "settings": model.settings,
        "n_inputs": encoding.n_inputs,
        "inputs": inputs,
        "all_levels": encoding.all_levels,
        "in_days": model.in_days,
        "origin": {key: x for key, x in origin.items() if x or key not in ("units", "alleles")},
    }
    if model.baseline:
        document |= {"version": VERSION, "baseline": model.baseline.as_json()}
    if encoding.pairs:
        document["pairs"] = encoding.pairs
    try:
        document["checksum"] = _checksum(document)
        text = json.dumps(document, indent=1, allow_nan=False, default=_plain)
    except TypeError as error:
        raise ValueError(f"this model cannot be saved: {error}") from error
    write_text(path, text + "\n")


def _checksum(document: dict[str, Any]) -> str:
    """Of the values, so that a file may be indented or sorted anew, or spell 1.0 as 1."""

    def number(text: str) -> float:
        return int(value) if (value := float(text)).is_integer() else value

    values = json.loads(json.dumps(document, default=_plain), parse_float=number)
    text = json.dumps(values, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    raise TypeError(f"{value!r} is not a number, a string or a boolean")


def summary(result: Result) -> dict[str, Any]:
    """A result's scalar fields, as JSON values."""
    return {
        "objective": result.objective,
        "lower_bound": result.lower_bound,
        "status": str(result.status),
        "method": result.method,
        "n_samples": result.n_samples,
        "passes": result.passes,
        "device": result.device,
        "timings": result.timings,
        "phases": result.phases,
        "energy": result.energy,
        "traffic": asdict(result.traffic),
    }


def read_model(path: str | os.PathLike[str]) -> Model:
    """Read a model. A damaged file, or one from a later version, raises a ValueError."""
    name = os.fspath(path)
    with open(path, "rb") as file:
        try:
            document = json.load(file)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{name} is not a psfit model: it is not valid JSON") from error
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ValueError(f"{name} is not a psfit model")
    require_version(f"{name} has model", document.get("version"), VERSION)
    try:
        intact = "checksum" not in document or document.pop("checksum") == _checksum(document)
        model = _parse(_upgraded(document))
        _expect(intact, "its checksum is wrong. If you edited it on purpose, delete that field")
        return model
    except (
        LookupError,
        AttributeError,
        TypeError,
        ValueError,
        OverflowError,
        MemoryError,
        RecursionError,
    ) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise ValueError(f"{name} is a damaged psfit model: {cause}") from error


def _upgraded(document: dict[str, Any]) -> dict[str, Any]:
    if document["version"] == 1:
        document = document | {"link": "identity", "outputs": None, "offset": None}
    if document["version"] <= 2:
        timings = dict(document["result"].get("timings", {}))
        result = {"phases": timings, "timings": {"compute": sum(timings.values())}, "energy": {}}
        document = document | {"origin": {}}
        document["result"] = document["result"] | result
    if document["version"] <= 3:
        document = document | {"all_levels": False, "in_days": False}
    solver = document["settings"].get("solver")
    if isinstance(solver, dict) and solver.get("name") == "DiHOA":
        solver.pop("master", None)  # in early files, where it could only be "scip"
    return document


def _parse(document: dict[str, Any]) -> Model:
    loss, link, inputs, outputs = (document[key] for key in ("loss", "link", "inputs", "outputs"))
    _expect(loss in (*LOSSES, "custom"), f"the loss {loss!r} is unknown")
    _expect(link in ("identity", "log"), f"the link {link!r} is unknown")
    classes, n_outputs = None, 1 if outputs is None else len(outputs)
    if document["classes"] is not None:
        classes = np.array(document["classes"]["values"], dtype=document["classes"]["dtype"])
        _expect(classes.ndim == 1 and len(classes) > 1, "there must be at least two classes")
        n_outputs = len(classes) if len(classes) > 2 and loss != "ordinal" else n_outputs
    _expect(
        loss == "custom" or LOSSES[loss].classifies == (classes is not None),
        "the loss and the classes disagree",
    )
    encoding = Encoding(int(document["n_inputs"]))
    require_room(8 * encoding.n_inputs * (n_outputs + 3), "it", "Check its n_inputs")
    if inputs is not None:
        _expect(len(inputs) == encoding.n_inputs, "inputs and n_inputs disagree")
        levels = {
            i: list(map(str, item["levels"])) for i, item in enumerate(inputs) if "levels" in item
        }
        encoding = Encoding(len(inputs), [str(item["name"]) for item in inputs], levels)
    origin, all_levels = _checked(Origin(**document["origin"])), bool(document["all_levels"])
    encoding = replace(encoding, origin=origin, all_levels=all_levels)
    pairs, width = tuple(map(tuple, document.get("pairs", ()))), len(encoding.sources)
    _expect(all(0 <= i < j < width for i, j in pairs), "a pair is not of two columns")
    encoding = replace(encoding, pairs=pairs)

    intercept = np.array(document["intercept"], dtype=np.float64)
    _expect(intercept.shape == (n_outputs,), "there must be one intercept for each output")
    coef = np.zeros((len(encoding.sources), len(intercept)))
    chosen = np.array([feature["column"] for feature in document["features"]], dtype=np.intp)
    _expect(bool((np.diff(chosen, prepend=-1) > 0).all()), "the features are out of order")
    _expect(len(encoding.with_parents(chosen)) == len(chosen), "a pair lacks a parent")
    for column, feature in zip(chosen.tolist(), document["features"], strict=True):
        _expect(feature["name"] == encoding.name_of(column), "features and inputs disagree")
        coef[column] = feature["coef"]
    _expect(
        bool(np.isfinite(coef).all() and np.isfinite(intercept).all()),
        "a coefficient is not finite",
    )

    stored = document["result"]
    result = Result(
        coef,
        intercept,
        float(stored["objective"]),
        Status(stored["status"]),
        str(stored["method"]),
        int(stored["n_samples"]),
        lower_bound=None if stored["lower_bound"] is None else float(stored["lower_bound"]),
        passes=float(stored["passes"]),
        warnings=list(stored["warnings"]),
        timings={name: float(value) for name, value in dict(stored["timings"]).items()},
        phases=dict(stored["phases"]),
        energy=dict(stored["energy"]),
        traffic=_traffic(**stored["traffic"]),
        device=str(stored.get("device", "cpu")),
        parameters=_parameters(document, classes),
    )
    return Model(
        loss=loss,
        link=link,
        encoding=encoding,
        chosen=chosen,
        classes=classes,
        target=document["target"],
        outputs=None if outputs is None else list(map(str, outputs)),
        offset=None if document["offset"] is None else str(document["offset"]),
        settings=dict(document["settings"]),
        result=result,
        in_days=bool(document["in_days"]),
        baseline=Baseline.from_json(document["baseline"]) if "baseline" in document else None,
    )


def _parameters(document: dict[str, Any], classes: np.ndarray | None) -> Floats | None:
    if not (name := document["loss"] in LOSSES and LOSSES[document["loss"]].parameter_name):
        return None
    values = np.atleast_1d(np.array(document[name], dtype=np.float64))
    if classes is None:
        _expect(values.shape == (1,) and 0 < values[0] < np.inf, f"the {name} must be above zero")
    else:
        _expect(values.shape == (len(classes) - 1,), "the thresholds and the classes disagree")
        ascending = np.isfinite(values).all() and (np.diff(values) >= 0).all()
        _expect(bool(ascending), "the thresholds must be finite and in order")
    return values


def _checked(origin: Origin) -> Origin:
    _expect(origin.first_index in (None, 0, 1), "first_index must be 0, 1 or null")
    return replace(
        origin,
        fills={name: x if isinstance(x, str) else float(x) for name, x in origin.fills.items()},
        na_values=tuple(map(str, origin.na_values)),
        units={name: str(unit) for name, unit in origin.units.items()},
        alleles={name: (str(one), str(other)) for name, (one, other) in origin.alleles.items()},
    )


def _traffic(rounds: int, bytes: int, levels: Any = ()) -> Traffic:
    return Traffic(int(rounds), int(bytes), {name: Traffic(**levels[name]) for name in levels})


def _expect(holds: bool, complaint: str) -> None:
    if not holds:
        raise ValueError(complaint)
