"""The command's options."""

import argparse

from psfit._version import __version__

_ABOUT_DATA = (
    "CSV or TSV, Excel, LIBSVM, Parquet, Feather, .npy, .npz or HDF5: files, a folder or a pattern"
)


def build_parser() -> argparse.ArgumentParser:
    """The parser of ``psfit`` and its subcommands."""
    parser = argparse.ArgumentParser(
        prog="psfit",
        description="Find the best model with at most k features. Under mpirun, each rank takes "
        "its share of the rows.",
    )
    parser.add_argument("--version", action="version", version=f"psfit {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        # An abbreviation would stop working when a later option shares it.
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    _fit_options(command("fit", "choose and fit at most k columns of a table"))
    path = command("path", "print the best model of every size")
    _shared_options(path, "the largest size (default: up to 50)")
    _predict_options(command("predict", "predict each row of a table with a saved model"))
    _show_options(command("show", "print a saved model, or write its coefficients as CSV"))
    _prune_options(command("prune", "make a pretrained language model sparse, in one shot"))
    command("doctor", "show MPI, ranks, devices, BLAS and threads, and what to fix")
    command("compile", "compile every kernel now, so that no fit or cluster job has to")
    return parser


def _fit_options(parser: argparse.ArgumentParser) -> None:
    output = _shared_options(parser, "the most columns to choose (default: k is chosen too)")
    output.add_argument("--out", metavar="MODEL.json", help="save the model")
    output.add_argument(
        "--stability",
        type=int,
        metavar="N",
        help="show how often each column is chosen in N half-samples",
    )
    output.add_argument(
        "--n-best", type=int, metavar="N", help="show the N best subsets, and what they share"
    )
    tests = parser.add_argument_group("inference")
    tests.add_argument(
        "--infer", action="store_true", help="show p-values and intervals valid after selection"
    )
    tests.add_argument("--splits", type=int, metavar="N", help="of the rows (default: 50)")
    tests.add_argument(
        "--alpha", type=float, metavar="CHANCE", help="that any interval misses (default: 0.05)"
    )
    choice = parser.add_argument_group("choosing k, and the ridge unless --l2 is given")
    choice.add_argument("--max-k", type=int, metavar="K", help="try every size up to this")
    choice.add_argument("--criterion", choices=["cv", "aic", "bic", "ebic"], help="default: cv")
    choice.add_argument("--folds", type=int, metavar="N", help="shuffled folds for cv (default: 5)")
    choice.add_argument("--repeats", type=int, metavar="N", help="draw the folds N times")
    choice.add_argument(
        "--fold-groups", metavar="COLUMN", help="rows with one value of it stay in one fold"
    )
    choice.add_argument(
        "--scoring", metavar="NAME", help="a scikit-learn scorer for the folds, such as roc_auc"
    )
    choice.add_argument(
        "--one-standard-error",
        action="store_true",
        help="take the smallest k within one standard error of the best",
    )


def _shared_options(parser: argparse.ArgumentParser, about_k: str) -> argparse._ArgumentGroup:
    """Add the options of both `fit` and `path`, and return the group for output."""

    def columns(group: argparse._ArgumentGroup, flag: str, summary: str) -> None:
        group.add_argument(
            flag, nargs="+", action="extend", default=[], metavar="COLUMN", help=summary
        )

    data = parser.add_argument_group("data")
    data.add_argument("data", nargs="+", metavar="DATA", help=_ABOUT_DATA)
    data.add_argument(
        "--target",
        metavar="COLUMN",
        help="what to predict; rows without it are dropped. For a bare matrix, also a position or "
        "a .npy file; for genotypes, a table as FILE or FILE:COLUMN (default: a LIBSVM file's "
        "labels, an array named y, or the phenotype in the .fam)",
    )
    data.add_argument("--sample-weight", metavar="COLUMN", help="the weight of each row")
    data.add_argument("--offset", metavar="COLUMN", help="a known part of the linear predictor")
    data.add_argument(
        "--event",
        metavar="COLUMN",
        help="1 if seen, 0 if censored: fits Cox's model, with the target as time",
    )
    data.add_argument(
        "--strata", metavar="COLUMN", help="for Cox's model: groups with their own baseline"
    )
    data.add_argument(
        "--entry", metavar="COLUMN", help="for Cox's model: when each row came under observation"
    )
    columns(data, "--columns", "the only columns to choose from")
    columns(data, "--exclude", "columns to leave out")
    columns(data, "--text", "columns to treat as categories although they hold numbers")
    data.add_argument(
        "--missing",
        choices=["error", "drop", "impute"],
        default="error",
        help="for a missing feature: stop, drop the row, or take the column's mean or commonest "
        "level (default: error)",
    )
    data.add_argument(
        "--max-memory",
        metavar="SIZE",
        help="for each rank, such as 4G; Parquet and arrays that need more are streamed from disk "
        "(default: its part of the free memory)",
    )
    _file_options(parser)

    model = parser.add_argument_group("model")
    model.add_argument("-k", type=int, help=f"{about_k}; a text column counts once")
    model.add_argument(
        "--loss",
        choices=[
            "squared",
            "huber",
            "poisson",
            "gamma",
            "quantile",
            "tweedie",
            "negative_binomial",
            "logistic",
            "ordinal",
            "hinge",
            "squared_hinge",
            "cox",
        ],
        help="default: logistic if the target is text or has two values, else squared",
    )
    model.add_argument("--l2", type=float, help="ridge penalty (default: 0, or 1e-4 for classes)")
    model.add_argument("--huber-delta", type=float, metavar="DELTA", help="in the target's units")
    model.add_argument("--quantile", type=float, help="for the quantile loss (default: 0.5)")
    model.add_argument("--power", type=float, help="for the Tweedie loss, 1 to 2 (default: 1.5)")
    model.add_argument(
        "--dispersion", type=float, help="for the negative binomial loss (default: estimated)"
    )
    model.add_argument(
        "--order",
        nargs="+",
        metavar="CLASS",
        help="for the ordinal loss: the classes from lowest to highest (default: sorted)",
    )
    model.add_argument(
        "--ties", choices=["breslow", "efron"], help="for Cox's model (default: breslow)"
    )
    model.add_argument(
        "--class-weight", choices=["balanced"], help="give all classes the same total weight"
    )
    model.add_argument("--lower", type=float, help="least coefficient; 0 gives a non-negative fit")
    model.add_argument("--upper", type=float, help="largest coefficient")
    model.add_argument(
        "--no-intercept", dest="fit_intercept", action="store_false", help="fit through the origin"
    )
    model.add_argument(
        "--no-standardize",
        dest="standardize",
        action="store_false",
        help="let the ridge act in the columns' own units",
    )
    columns(model, "--include", "columns that are always in the model; they count towards k")
    columns(model, "--unpenalized", "for Cox's model: as --include, but without the ridge")
    model.add_argument(
        "--interactions",
        action="store_true",
        help="consider products of two columns too, each beside both its parents; k counts all",
    )
    model.add_argument(
        "--reference",
        action="append",
        default=[],
        metavar="COLUMN=LEVEL",
        help="the level of a text column that the others are compared with (default: the first)",
    )

    search = parser.add_argument_group("search")
    search.add_argument(
        "--solver",
        choices=["auto", "bicadmm", "tracking", "gates", "exact", "dipoa", "dihoa"],
        default="auto",
        help="auto takes the cheapest route; bicadmm always iterates by consensus; "
        "tracking talks to neighbours only; gates is federated; exact, dipoa and dihoa prove "
        "their answer, and Ctrl-C stops them with the best so far (default: auto)",
    )
    search.add_argument(
        "--gap", type=float, metavar="SHARE", help="at which a proof is complete (default: 1e-4)"
    )
    search.add_argument("--node-limit", type=int, metavar="N", help="the most nodes in a proof")
    search.add_argument(
        "--graph",
        choices=["ring", "path", "star", "grid", "complete", "random"],
        help="who talks to whom under --solver tracking (default: ring)",
    )
    search.add_argument(
        "--effort",
        choices=["low", "normal", "high"],
        default="normal",
        help="how long to look for a better subset (default: normal)",
    )
    search.add_argument(
        "--device",
        choices=["auto", "cpu", "cuda"],
        default="auto",
        help="auto takes a GPU when there is one and the problem is large (default: auto)",
    )
    search.add_argument(
        "--time-limit", type=float, metavar="SECONDS", help="then return the best model so far"
    )
    search.add_argument("--random-state", type=int, default=0, metavar="SEED", help="default: 0")
    search.add_argument(
        "--n-threads", type=int, metavar="N", help="per rank (default: its share of the cores)"
    )

    gates = parser.add_argument_group("for --solver gates")
    gates.add_argument(
        "--clients", metavar="COLUMN", help="each row's (default: one for each rank)"
    )
    gates.add_argument("--exchange", choices=["gradients", "parameters"], help="default: gradients")
    gates.add_argument("--rounds", type=int, metavar="N", help="default: 1000")
    gates.add_argument(
        "--participation", type=float, metavar="SHARE", help="of clients in a round (default: 1)"
    )
    gates.add_argument("--dropout", type=float, metavar="CHANCE", help="of no answer (default: 0)")

    saving = parser.add_argument_group("checkpoints")
    saving.add_argument(
        "--checkpoint", metavar="FILE", help="keep the progress there, also on SIGTERM"
    )
    saving.add_argument("--checkpoint-every", type=float, metavar="SECONDS", help="default: 60")
    saving.add_argument(
        "--resume", action="store_true", help="go on from the checkpoint, if it exists"
    )

    output = parser.add_argument_group("output")
    output.add_argument(
        "--profile", action="store_true", help="show each rank's time, traffic and energy"
    )
    output.add_argument("--plot", metavar="FOLDER", help="write pictures there, as PNG")
    output.add_argument("--json", action="store_true", help="print the result as JSON")
    output.add_argument("--verbose", action="store_true", help="log each step to standard error")
    return output


def _file_options(parser: argparse.ArgumentParser) -> None:
    files = parser.add_argument_group("how the files are written (default: found from them)")
    files.add_argument(
        "--format",
        choices=["csv", "excel", "libsvm", "parquet", "feather", "npy", "npz", "hdf5", "plink"],
    )
    files.add_argument("--covariates", metavar="FILE", help="more features, beside genotypes")
    files.add_argument(
        "--sheet", metavar="NAME", help="of a workbook (default: the first with the target)"
    )
    files.add_argument(
        "--transpose",
        action="store_true",
        help="each row is a variable, with its name in the first column",
    )
    files.add_argument("--delimiter", metavar="CHARACTER", help="or tab, or space")
    files.add_argument("--decimal", choices=[".", ","], metavar="MARK", help=". or ,")
    files.add_argument("--encoding", metavar="NAME", help="such as cp1250 or shift_jis")
    files.add_argument("--skip-rows", type=int, metavar="N", help="the lines above the header")
    files.add_argument(
        "--no-header", dest="header", action="store_false", help="name the columns x0, x1, ..."
    )
    files.add_argument(
        "--na-values",
        nargs="+",
        action="extend",
        metavar="TEXT",
        help="more spellings of a missing value, such as -999",
    )
    files.add_argument(
        "--no-default-na",
        dest="default_na",
        action="store_false",
        help="read NA and the like as text",
    )
    files.add_argument(
        "--first-index", type=int, choices=[0, 1], help="of a LIBSVM file's first column"
    )


def _show_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL.json", help="from `psfit fit --out` or psfit.save")
    form = parser.add_mutually_exclusive_group()
    form.add_argument(
        "--csv",
        nargs="?",
        const="-",
        metavar="FILE.csv",
        help="write the coefficients there, or to standard output",
    )
    form.add_argument("--json", action="store_true", help="print the model as `fit --json` does")


def _predict_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL.json", help="from `psfit fit --out` or psfit.save")
    parser.add_argument("data", nargs="+", metavar="DATA", help=_ABOUT_DATA)
    parser.add_argument(
        "--missing",
        choices=["error", "drop", "impute"],
        help="for a missing feature: stop, leave the row's prediction empty, or impute as the fit "
        "did (default: impute if it did, else error)",
    )
    parser.add_argument(
        "--columns",
        nargs="+",
        action="extend",
        metavar="COLUMN",
        help="the only columns to use; a bare matrix is then matched by position among these",
    )
    _file_options(parser)
    parser.add_argument("--proba", action="store_true", help="add each class's probability")
    parser.add_argument("--out", metavar="FILE.csv", help="write here instead of standard output")
    curves = parser.add_argument_group("for Cox's model")
    curves.add_argument(
        "--times",
        nargs="+",
        action="extend",
        default=[],
        type=float,
        metavar="TIME",
        help="add the chance of lasting beyond each of these",
    )
    curves.add_argument("--median", action="store_true", help="add the median survival time")
    curves.add_argument("--strata", metavar="COLUMN", help="each row's (default: as in the fit)")
    curves.add_argument(
        "--entry", metavar="COLUMN", help="a time until which each row is known to have lasted"
    )


def _prune_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a causal language model: a Hugging Face name, or a folder")
    add("--text", required=True, metavar="FILE", help="to calibrate on; UTF-8, plain or .gz")
    add("--out", required=True, metavar="FOLDER", help="a new one, for the model and tokenizer")
    add("--sparsity", type=float, metavar="SHARE", help="of each layer's weights that become zero")
    add(
        "--pattern",
        default="unstructured",
        help="unstructured, per_output, inputs, or one such as 2:4 (default: unstructured)",
    )
    add(
        "--exclude",
        nargs="+",
        action="extend",
        default=[],
        metavar="MODULE",
        help="names or wildcards of modules that stay dense, as the output layer always does",
    )
    add("--windows", type=int, default=128, metavar="N", help="to calibrate on (default: 128)")
    add("--length", type=int, metavar="TOKENS", help="of a window (default: up to 256)")
    add("--test-text", metavar="FILE", help="for the perplexity (default: what follows in --text)")
    add("--test-windows", type=int, default=16, metavar="N", help="default: 16")
    add("--damping", type=float, default=0.01, metavar="SHARE", help="default: 0.01")
    add("--effort", choices=["low", "normal", "high"], default="normal", help="default: normal")
    add(
        "--device",
        choices=["auto", "cpu", "cuda"],
        default="auto",
        help="auto takes a GPU for each rank if PyTorch sees one (default: auto)",
    )
    add("--checkpoint", metavar="FOLDER", help="save each block there, and go on from those in it")
    add("--json", action="store_true", help="print JSON, with each layer's error")
