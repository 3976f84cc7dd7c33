"""PLINK's .bed files, with the variants in their .bim and the samples in their .fam."""

import logging
import os
import zlib
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from psfit.comm.base import Communicator
from psfit.io.encoding import Origin
from psfit.io.names import ByName, Names
from psfit.io.readers.samples import OpenTable, Samples, fields_of
from psfit.io.readers.source import BlockSource, Request
from psfit.io.readers.splitting import own_ranges
from psfit.io.table import Table
from psfit.kernels.arrays import Mask
from psfit.problems.genotypes import COPIES, HEADER, Genotypes

# What a .bim file has for the allele that no sample showed.
_UNKNOWN = ("0", ".")


def open_plink(request: Request, open_table: OpenTable) -> "Plink":
    """Several files hold more variants of the same samples, as chromosomes do. Collective."""
    files, names, alleles, columns, target, notes = request.comm.from_rank_0(
        lambda: _survey(request, open_table)
    )
    own, n_samples = np.zeros(len(columns[0].places), bool), len(columns[0].places)
    for _, rows in own_ranges([n_samples], request.comm):
        own[rows.start : rows.stop] = True
    outcomes, covariates = (table[own] for table in columns)
    held = {name: table.cells(name) for table in (outcomes, covariates) for name in table.names}
    others = Table.of(held, outcomes.places).with_text(request.text)
    variants = Names(names)
    with request.comm.agreed():
        for name in (name for name in request.text if name in variants):
            raise ValueError(f"{name!r} is a variant, which counts alleles and cannot be text")
        for name in (name for name in held if name in variants):
            raise ValueError(f"{name!r} names both a variant and a column about the samples")
    return Plink(
        request,
        Names([*names, *covariates.names]) if len(covariates.names) else variants,
        extras=[name for name in outcomes.names if name not in covariates.names],
        text=set(others.texts),
        target=target,
        notes=notes,
        n_rows=int(own.sum()),
        by_columns=True,
        variants=variants,
        alleles=ByName(variants, alleles),
        calls=Genotypes(files, n_samples, np.flatnonzero(own), np.arange(0), np.zeros(0)),
        others=others,
    )


def _survey(request: Request, open_table: OpenTable) -> tuple[Any, ...]:
    samples, files, bims = None, [], []
    for path in request.paths:
        own = Samples.in_fam(_beside(path, ".fam"), request)
        if (samples := samples or own).ids != own.ids:
            raise ValueError(
                f"{own.path} and {samples.path} list other samples, or in another order. "
                "Several .bed files must hold more variants of the same samples"
            )
        bims.append(fields_of(_beside(path, ".bim"), request))
        _require_size(path, len(own.ids), len(bims[-1]))
        files.append((path, len(bims[-1])))
    assert samples is not None
    bim, notes = np.concatenate(bims), list[str]()
    outcomes, target = samples.outcomes(open_table, notes)
    columns = outcomes, samples.covariates(open_table, notes)
    return files, _names(bim, notes), bim[:, 4:].copy(), columns, target, notes


def _beside(bed: str, suffix: str) -> str:
    if not (path := Path(bed).with_suffix(suffix)).is_file():
        raise FileNotFoundError(f"{path}: no such file, and {bed} cannot be read without it")
    return str(path)


def _require_size(path: str, n_samples: int, n_variants: int) -> None:
    with open(path, "rb") as file:
        if file.read(HEADER) != b"\x6c\x1b\x01":
            raise ValueError(f"{path} is no .bed file by variants: write one with --make-bed")
    size, due = os.path.getsize(path), HEADER + n_variants * -(-n_samples // 4)
    if size != due:
        raise ValueError(
            f"{path} has {size:,} bytes, but the {n_samples:,} samples of its .fam and the "
            f"{n_variants:,} variants of its .bim take {due:,}: it is cut short, or they do not "
            "belong together"
        )


def _names(bim: np.ndarray, notes: list[str]) -> list[str]:
    """A variant without a name of its own is named by its place and its sorted alleles."""
    names, counts = bim[:, 1].tolist(), Counter(bim[:, 1])
    unnamed = [j for j, name in enumerate(names) if name == "." or counts[name] > 1]
    for j in unnamed:
        name = ":".join([bim[j, 0], bim[j, 3], *sorted(bim[j, 4:])])
        counts[name] += 1
        names[j] = name if counts[name] == 1 else f"{name}:{counts[name]}"
    if unnamed:
        notes.append(
            f"named {len(unnamed):,} variants without a unique name by their place, "
            f"like {names[unnamed[0]]!r:.60}"
        )
    return names


@dataclass(eq=False, kw_only=True)
class Plink(BlockSource):
    """The features are the `variants`, and after them any covariates."""

    variants: Names
    #: For each variant, the allele that is counted and the other.
    alleles: ByName
    #: This rank's samples, without any variant chosen.
    calls: Genotypes
    #: The phenotypes and covariates.
    others: Table
    #: The variants of which `blocks` counts the second allele, and what a missing call counts as.
    swapped: Collection[str] = ()
    means: Mapping[str, Any] = field(default_factory=dict)

    def precision(self, names: Names) -> Any:
        return np.float64

    def blocks(self, names: Names) -> Iterator[Table]:
        own, places = names.without(self.others.names), self.others.places
        calls = self._genotypes(own, np.ones(self.n_rows, bool))
        copies = np.concatenate([np.zeros((0, len(own))), *calls.blocks(np.arange(len(own)))])
        cells = {
            name: np.nan_to_num(
                2 - x if name in self.swapped else x, nan=self.means.get(name, np.nan)
            )
            for name, x in zip(own, copies.T, strict=True)
        }
        yield Table.of({n: cells[n] if n in cells else self.others.cells(n) for n in names}, places)

    def imputed(self, names: Names, kept: Mask, comm: Communicator) -> Genotypes:
        """These variants, with their means over all ranks' `kept` rows. Collective."""
        with comm.agreed():
            calls, called = self._genotypes(names, kept), ~np.isnan(COPIES)
            counts = calls.sums(np.arange(len(names)), np.ones((1, len(calls.rows))))
        first = " ".join(self.alleles.rows[calls.variants, 0])
        comm.require_same({"the checksum of the counted alleles": zlib.crc32(first.encode())})
        counts = comm.sum(counts.ravel()).reshape(-1, len(COPIES))
        if (n_missing := int(counts[:, ~called].sum())) and comm.rank == 0:
            logging.getLogger("psfit").warning(f"took {n_missing:,} missing calls as their means")
        means = counts[:, called] @ COPIES[called] / np.maximum(counts[:, called].sum(axis=1), 1)
        return replace(calls, fills=means)

    def counting(self, fitted: Origin, names: Names) -> Self:
        # PLINK puts each file's rarer allele first, so two files of one study often differ.
        shared, swapped = [n for n in names if n in fitted.alleles and n in self.variants], set()
        for name in shared:
            theirs, own = fitted.alleles[name], self.alleles[name]
            if not _alike(own, theirs):
                if not _alike(own[::-1], theirs):
                    raise ValueError(
                        f"variant {name!r} has the alleles {'/'.join(own)} here, but had "
                        f"{'/'.join(theirs)} in the fit. If that is the other strand, flip it"
                    )
                swapped.add(name)
        return replace(self, swapped=swapped, means={name: fitted.fills[name] for name in shared})

    def _genotypes(self, names: Names, kept: Mask) -> Genotypes:
        for path, _ in self.calls.files:
            self.request.require_unchanged(path)
        variants = np.fromiter(map(self.variants.index, names), np.intp, len(names))
        rows, fills = self.calls.rows[kept], np.full(len(names), np.nan)
        return replace(self.calls, rows=rows, variants=variants, fills=fills)


def _alike(first: tuple[str, ...], second: tuple[str, ...]) -> bool:
    pairs = zip(first, second, strict=True)
    return all(a.upper() == b.upper() or a in _UNKNOWN or b in _UNKNOWN for a, b in pairs)
