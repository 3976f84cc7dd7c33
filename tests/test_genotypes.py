"""PLINK files, against the matrices that bed-reader makes of them."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from bed_reader import open_bed, to_bed
from numpy.testing import assert_allclose

import psfit
from tests import launching

N, P = 203, 60
IDS = [f"00{row}" for row in range(N)]


def study():
    rng = np.random.default_rng(0)
    calls = rng.binomial(2, rng.uniform(0.1, 0.9, P), (N, P)).astype(float)
    y = calls[:, 3] - calls[:, 17] + calls[:, 40] + rng.normal(size=N) / 2
    calls[rng.random((N, P)) < 0.1] = np.nan
    calls[:, 5], calls[:, 6] = np.nan, 1
    return calls, y.round(4)


CALLS, Y = study()


def write(path, calls=CALLS, y=Y, first=0, **properties):
    n, p = calls.shape
    names = {"fid": ["f"] * n, "iid": IDS[:n], "sid": [f"rs{first + j}" for j in range(p)]}
    alleles = {"allele_1": ["A"] * p, "allele_2": ["G"] * p, "bp_position": range(p)}
    to_bed(path, calls.copy(), names | alleles | {"pheno": list(map(str, y))} | properties)
    return path


def imputed(calls, like=None):
    means = pd.DataFrame(calls if like is None else like).mean().fillna(0)
    return pd.DataFrame(calls).fillna(means).add_prefix("rs")


def assert_same(model, truth):
    assert_allclose(model.coef_, truth.coef_, atol=1e-6)
    assert_allclose(model.intercept_, truth.intercept_, atol=1e-6)


@pytest.fixture
def bed(tmp_path):
    return write(tmp_path / "study.bed")


def test_public_file_with_missing_calls(data_dir):
    matrix = imputed(open_bed(data_dir / "plink_missing.bed").read(dtype="float64")).to_numpy()
    y = matrix[:, [10, 200, 400]].sum(axis=1) + np.random.default_rng(0).normal(size=200) / 2
    X, none = psfit.read(data_dir / "plink_missing.bed")
    model, truth = (psfit.SparseRegressor(5).fit(each, y) for each in (X, matrix))
    assert none is None
    assert model.feature_names_in_[10] == "snp_11"
    assert_same(model, truth)
    assert_allclose(model.predict(X), truth.predict(matrix))


@pytest.mark.parametrize("n_ranks", [1, 3])
@pytest.mark.parametrize("solver", ["auto", "bicadmm", "exact"])
def test_fit_equals_that_of_the_imputed_matrix(bed, loss, solver, n_ranks):
    kind = psfit.SparseRegressor if loss == "squared" else psfit.SparseClassifier

    def fit(X, y, comm=None):
        model = kind(3, l2=0.01, solver=solver, comm=comm)
        return model.fit(X, y if loss == "squared" else y > 1)

    model = psfit.run_agents(n_ranks, lambda comm: fit(*psfit.read(bed, comm=comm), comm))[0]
    assert_same(model, fit(imputed(CALLS), Y))


def test_cross_validation(bed):
    data = psfit.read(bed), (imputed(CALLS), Y)
    assert_same(*(psfit.SparseRegressorCV(ks=[2, 3, 4], cv=3).fit(*each) for each in data))


def test_chromosomes_in_files_of_their_own(tmp_path):
    write(tmp_path / "chr2.bed", CALLS[:, :25])
    write(tmp_path / "chr10.bed", CALLS[:, 25:], first=25)
    truth = psfit.SparseRegressor(3).fit(imputed(CALLS), Y)
    for path in (tmp_path, tmp_path / "chr*.bed", tmp_path / "chr*"):
        assert_same(psfit.SparseRegressor(3).fit(*psfit.read(path)), truth)


def test_samples_without_a_phenotype_do_not_count_in_the_means(tmp_path):
    status = np.where(np.arange(N) % 7, 1 + (Y > 1), np.where(np.arange(N) % 2, -9, 0))
    X, y = psfit.read(write(tmp_path / "a.bed", y=status).with_suffix(""), exclude="rs0")
    kept = imputed(CALLS[status > 0]).drop(columns="rs0"), status[status > 0]
    assert_same(*(psfit.SparseClassifier(3, l2=0.01).fit(*each) for each in ((X, y), kept)))


@pytest.mark.parametrize(
    ("columns", "options", "name"),
    [
        (["FID", "IID", "bmi"], {"sep": " "}, ""),
        (["FID", "IID", "bmi"], {"sep": "\t", "header": False}, ""),
        (["FID", "IID", "age", "bmi"], {"sep": " ", "header": False}, ":PHENO2"),
        (["IID", "age", "bmi"], {"sep": "\t", "header": ["#IID", "age", "bmi"]}, ":bmi"),
        (["bmi", "age", "IID"], {}, ":bmi"),
        (["IID", "bmi"], {"header": ["sample", "bmi"]}, ""),
    ],
)
def test_phenotypes_are_matched_by_id(bed, columns, options, name):
    table = pd.DataFrame({"FID": "f", "IID": IDS, "age": 40.5, "bmi": Y})
    table.loc[0, "bmi"], table.loc[1, "IID"] = -9, "stranger"
    table.sample(frac=1, random_state=0)[columns].to_csv(
        path := bed.with_name("pheno.txt"), index=False, **options
    )
    X, y = psfit.read(bed, target=f"{path}{name}")
    assert X.shape == (N - 2, P)
    assert_allclose(y, Y[2:])


@pytest.mark.parametrize("name", ["pheno.txt", "pheno.txt.gz"])
def test_phenotypes_without_a_header_that_begin_with_a_stranger(bed, name):
    family = open_bed(bed).fid[0]
    table = pd.DataFrame({"FID": family, "IID": ["stranger", *IDS], "bmi": [1.5, -999, *Y[1:]]})
    table.to_csv(path := bed.with_name(name), sep=" ", index=False, header=False)
    assert_allclose(psfit.read(bed, target=str(path), na_values=-999)[1], Y[1:])


def test_bed_readers_missing_calls_are_pointed_out(bed):
    with pytest.warns(UserWarning, match="genotypes with -127"):
        psfit.SparseRegressor(2).fit(open_bed(bed).read(dtype="int8"), Y)


@pytest.mark.parametrize("n_centres", [3, 12])
def test_covariates(bed, command, n_centres):
    rng = np.random.default_rng(1)
    table = pd.DataFrame({"age": rng.normal(size=N).round(3), "centre": np.arange(N) % n_centres})
    y = Y + 2 * table.age + table.centre
    table["centre"], table.loc[4, "age"] = "c" + table.centre.astype(str), np.nan
    table.assign(IID=IDS)[::-1].to_csv(path := bed.with_name("covariates.csv"), index=False)
    write(bed, y=y)
    with pytest.raises(ValueError, match=r"missing value.*sample 5 of.*'age'"):
        psfit.SparseRegressor(5).fit(*psfit.read(bed, covariates=path))

    kept, out = table.dropna().index, bed.with_name("model.json")
    whole = imputed(CALLS[kept]).set_axis(kept).join(table)
    truth = psfit.SparseRegressor(5, include=["age"]).fit(whole, y[kept])
    files = bed, "--covariates", path, "--missing", "drop"
    command("fit", *files, "-k", 5, "--include", "age", "--out", out)
    assert_same(psfit.load(out), truth)
    predicted = command("predict", out, *files).out.replace('""', "").split()[1:]
    assert_allclose(np.array(predicted, float), truth.predict(whole), atol=1e-6)


def test_survival_times_in_a_table(bed, command):
    table = pd.DataFrame({"IID": IDS, "time": np.exp(-Y), "dead": np.arange(N) % 3 > 0})
    table.astype({"dead": int}).to_csv(path := bed.with_name("followed.csv"), index=False)
    found = command("fit", bed, "--target", path, "--event", "dead", "-k", 3, "--json")
    truth = psfit.SparseCox(3).fit(imputed(CALLS), table[["time", "dead"]])
    assert json.loads(found.out)["objective"] == pytest.approx(truth.result_.objective)


def test_new_samples_are_counted_and_filled_as_in_the_fit(bed, command):
    model, new = psfit.SparseRegressor(3).fit(*psfit.read(bed)), bed.with_name("new.bed")
    expected = model.predict(imputed(CALLS[:30], like=CALLS))
    psfit.save(model, out := bed.with_name("model.json"))
    write(new, 2 - CALLS[:30], [-9] * 30, allele_1=["G"] * P, allele_2=["A"] * P)
    assert_allclose(model.predict(psfit.read(new)[0]), expected)
    assert_allclose(psfit.load(out).predict(psfit.read(new)[0]), expected)
    assert_allclose(np.array(command("predict", out, new).out.split()[1:], float), expected)
    write(new, CALLS[:30], [-9] * 30, allele_1=["T"] * P, allele_2=["C"] * P)
    assert "'rs3' has the alleles T/C here" in command("predict", out, new, status=2).err


def test_variants_without_names(tmp_path):
    X, y = psfit.read(write(tmp_path / "a.bed", sid=["."] * (P - 2) + ["twin"] * 2))
    names = psfit.SparseRegressor(1).fit(X, y).feature_names_in_
    assert (names[3], len(set(names))) == ("0:3:A:G", P)


@pytest.mark.parametrize(
    ("suffix", "change", "cause"),
    [
        (".bed", lambda content: content[:-1], "cut short"),
        (".bed", lambda content: b"\x6c\x1b\x00" + content[3:], "--make-bed"),
        (".bim", lambda content: content.split(b"\n", 1)[1], "59 variants of its .bim"),
        (".fam", lambda content: b"f 1\n" + content, "line 1 of .*fam has 2 fields"),
        (".fam", lambda content: content.rstrip() + b"x", "phenotype of sample 203"),
        (".fam", None, "study.fam: no such file"),
    ],
)
def test_damaged_files_are_refused_on_every_rank(bed, suffix, change, cause):
    part = bed.with_suffix(suffix)
    part.write_bytes(change(part.read_bytes())) if change else part.unlink()

    def read(comm):
        with pytest.raises((ValueError, OSError), match=cause):
            psfit.read(bed, comm=comm)

    psfit.run_agents(2, read)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("IID,y\na,1\nb,2\n", "none of the samples"),
        ("IID,y\n000,1\n000,2\n", "'000' twice"),
        ("IID,y,z\n000,1,2\n001,2,3\n", "say which column"),
    ],
)
def test_tables_that_do_not_match(bed, written, content, cause):
    with pytest.raises(ValueError, match=cause):
        psfit.read(bed, target=written(content))


def test_files_of_other_samples_are_refused(bed):
    other = write(bed.with_name("other.bed"), first=P, iid=IDS[::-1])
    with pytest.raises(ValueError, match="other samples, or in another order"):
        psfit.read([bed, other])


def test_ranks_must_count_the_same_alleles(bed):
    beds = bed, write(bed.with_name("other.bed"), allele_1=["G"] * P, allele_2=["A"] * P)

    def fit(comm):
        with pytest.raises(ValueError, match="counted alleles"):
            psfit.SparseRegressor(3, comm=comm).fit(*psfit.read(beds[comm.rank]))

    psfit.run_agents(2, fit)


def test_a_changed_file_is_refused(bed):
    X, y = psfit.read(bed)
    shutil.copy(write(bed.with_name("other.bed"), CALLS[:, :9]), bed)
    with pytest.raises(ValueError, match="has changed"):
        psfit.SparseRegressor(3).fit(X, y)


@pytest.mark.mpi
def test_under_mpirun(bed):
    found = launching.psfit("fit", bed, "-k", 3, "--json", ranks=2)
    truth = psfit.SparseRegressor(3).fit(imputed(CALLS), Y)
    assert json.loads(found.stdout)["objective"] == pytest.approx(truth.result_.objective)
