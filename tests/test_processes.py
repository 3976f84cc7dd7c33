"""Time limits, Ctrl-C, forks, threads and the kernel cache."""

import os
import signal
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from sklearn.exceptions import ConvergenceWarning

import psfit
from tests.truth import assert_same_model, estimator, problem

# It compiles only one small kernel, for each of two types.
KERNEL = """
    import numpy as np
    from psfit import kernels

    for dtype in (np.float64, np.float32):
        X = np.arange(6, dtype=dtype).reshape(2, 3)
        assert kernels.dense_times(X, np.zeros(3), np.ones(3)).tolist() == [3, 12]
    assert np.isclose(kernels.logistic_rows(np.ones(1), np.zeros(1))[0], np.log(2))
"""


def python(*parts, stderr=subprocess.PIPE, **variables):
    command = [sys.executable, "-B", "-c", "\n".join(map(textwrap.dedent, parts))]
    done = subprocess.run(command, stderr=stderr, timeout=200, env=os.environ | variables)
    assert done.returncode == 0, done.stderr


def test_a_time_limit_that_ends_a_study_early_says_so():
    with pytest.warns(ConvergenceWarning, match="after 1 of 50 subsamples"):
        found = psfit.selection_frequencies(
            estimator("squared", 3, time_limit=1e-9), *problem("squared")
        )
    assert found.n_subsamples == 1


@pytest.mark.parametrize("kind", ["outputs", "classes", "groups"])
def test_a_time_limit_ends_a_fit_of_many_outputs_classes_or_columns(kind):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1000, 600 if kind == "groups" else 100))
    y = X[:, :30] @ rng.normal(size=(30, 70)) + 10 * rng.normal(size=(1000, 70))
    model = estimator(
        "squared" if kind == "outputs" else "logistic", 20, effort="high", time_limit=1e-9
    )
    if kind == "groups":
        model.set_params(k=3, feature_groups=np.arange(600) // 60)
    result = model.fit(
        X, {"outputs": y, "classes": y.argmax(axis=1), "groups": y[:, 0] > 0}[kind]
    ).result_
    assert result.status == "time_limit"
    assert model.support_.any()
    assert "perturbation" not in {step.phase for step in result.history}


@pytest.mark.parametrize("n_threads", [1, 2])
def test_ctrl_c_reaches_the_caller_from_inside_the_compiled_search(n_threads):
    X, y = problem("squared", n=60, p=3000, k=20, correlation=0.9)
    model = estimator("squared", 15, effort="low", n_threads=n_threads).fit(X, y)
    before, press = model.coef_.copy(), threading.Timer(0.3, signal.raise_signal, [signal.SIGINT])
    press.start()
    with pytest.raises(KeyboardInterrupt):
        model.set_params(effort="high").fit(X, y)
    np.testing.assert_array_equal(model.coef_, before)


def test_restarts_give_the_same_search_on_any_number_of_threads(loss):
    X, y = problem(loss, n=50, p=400, k=10, correlation=0.9)
    one, *others = (estimator(loss, 6, n_threads=n).fit(X, y) for n in (1, 2, 5))
    for other in others:
        assert_same_model(one, other)
        assert [s.objective for s in other.result_.history] == pytest.approx(
            [s.objective for s in one.result_.history]
        )


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_can_fit_whatever_another_thread_was_doing_at_the_fork():
    python(
        """
        import os, signal, threading, numpy as np, psfit

        X = np.random.default_rng(0).normal(size=(30, 5))

        def fit(times=1):
            for _ in range(times):
                psfit.SparseRegressor(2, n_threads=2, effort="low").fit(X, X[:, 0] ** 2)

        fit()
        threading.Thread(target=fit, args=[10**9], daemon=True).start()
        for _ in range(60):
            if not os.fork():
                signal.alarm(20)
                fit()
                os._exit(0)
            assert os.wait()[1] == 0
        os._exit(0)
        """,
        OPENBLAS_NUM_THREADS="2",
    )


def test_a_full_cache_fails_nothing_and_is_left_clean(tmp_path):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))"
    python(limit, KERNEL, NUMBA_CACHE_DIR=str(tmp_path))
    assert not [file for file in tmp_path.rglob("*") if file.is_file()]


def test_a_cache_that_is_shared_and_then_damaged_gives_no_wrong_kernel(tmp_path):
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda _: python(KERNEL, NUMBA_CACHE_DIR=str(tmp_path)), range(3)))
    files = sorted(tmp_path.rglob("*.nbc"))
    written = [file.stat().st_mtime_ns for file in files]
    python(KERNEL, NUMBA_CACHE_DIR=str(tmp_path))
    assert [file.stat().st_mtime_ns for file in files] == written != []
    for file in files:
        file.write_bytes(file.read_bytes()[:-100] + bytes(100))
    python(KERNEL, NUMBA_CACHE_DIR=str(tmp_path))


def test_a_terminal_is_told_of_compiling(tmp_path):
    screen, terminal = os.openpty()
    for _ in range(2):
        python(KERNEL, stderr=terminal, NUMBA_CACHE_DIR=str(tmp_path))
    assert os.read(screen, 1000).count(b"compiling") == 1
    os.close(screen), os.close(terminal)


def test_after_the_command_no_fit_compiles(command):
    assert "compiled in" in command("compile").out
    screen, terminal = os.openpty()
    fits = """
        import sys, numpy as np, psfit
        from psfit.problems.synthetic import planted

        data = planted(3000, 900, 5)
        by_columns = np.asfortranarray(data.X)
        psfit.SparseRegressorCV(ks=6, cv=2, l2s=0.1, n_threads=2).fit(by_columns, data.y)
        psfit.SparseClassifier(3, effort="low").fit(data.X.astype(np.float32), data.y.round() % 3)
        print("done", file=sys.stderr)
    """
    python(fits, stderr=terminal)
    assert os.read(screen, 1000).strip() == b"done"
    os.close(screen), os.close(terminal)


def test_no_module_is_in_a_cycle_of_imports():
    import grimp
    import networkx as nx

    graph = grimp.build_graph("psfit", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert list(nx.simple_cycles(nx.DiGraph(imports))) == []
