"""The built-in data sets."""

import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pandas as pd
import pooch
from filelock import FileLock
from sklearn import datasets

from heldout_core.data import synthetic
from heldout_core.data.image_sources import TorchvisionSet
from heldout_core.errors import Unavailable
from heldout_core.readers.files import read_file
from heldout_core.readers.images import TARGET, Images
from heldout_core.readers.table import Table
from heldout_core.settings import Settings


@dataclass(frozen=True)
class CatalogEntry:
    target: str
    credit: str
    load: Callable[[Settings], Table | Images]


@dataclass(frozen=True)
class PublishedZip:
    """One table inside an archive that its publisher hosts."""

    name: str
    file: str
    url: str
    sha256: str

    def __call__(self, settings: Settings) -> Table | Images:
        for directory in settings.dataset_directories:
            if (path := directory / self.name / self.file).is_file():
                return read_file(path.read_bytes())[0]
        with zipfile.ZipFile(self._download_archive(settings.home / "downloads")) as archive:
            member = next(name for name in archive.namelist() if Path(name).name == self.file)
            return read_file(archive.read(member))[0]

    def _download_archive(self, directory: Path) -> Path:
        # pooch replaces a file that has another hash, so the name must not match a user's file.
        file_name = f"{self.name}-{self.sha256[:16]}.zip"
        # pooch writes to a temporary file, checks the hash and only then renames it.
        try:
            with FileLock(directory / f"{self.name}.lock"):
                return Path(pooch.retrieve(self.url, self.sha256, file_name, directory))
        except (OSError, ValueError) as error:
            cause = (
                f"its SHA-256 checksum is not {self.sha256}"
                if isinstance(error, ValueError)
                else "the request failed"
            )
            raise Unavailable(
                f"'{self.name}' could not be downloaded from {self.url}: {cause}. Try again, or "
                f"put {self.name}/{self.file} in a directory that HELDOUT_DATASETS lists.",
                "dataset",
            ) from error


def _load_scikit_learn_table(loader_name: str, _settings: Settings) -> Table:
    bunch = getattr(datasets, loader_name)(
        **{"scaled": False} if loader_name == "load_diabetes" else {}
    )
    frame = pd.DataFrame(bunch.data, columns=[str(name) for name in bunch.feature_names])
    if "target_names" not in bunch:
        return Table.from_frame(frame.assign(target=bunch.target))
    return Table.from_frame(
        frame.assign(target=pd.Series(bunch.target_names[bunch.target]).astype("str"))
    )


def _build_scikit_learn_entry(loader_name: str, credit: str) -> CatalogEntry:
    return CatalogEntry(
        "target",
        f"{credit}, as shipped with scikit-learn",
        partial(_load_scikit_learn_table, loader_name),
    )


def _build_synthetic_entry(problem: synthetic.SyntheticProblem) -> CatalogEntry:
    return CatalogEntry(
        synthetic.TARGET, f"Synthetic: {problem.description}", lambda _: problem.make_table()
    )


FASHION_MNIST_CLASSES = (
    "t-shirt",
    "trouser",
    "pullover",
    "dress",
    "coat",
    "sandal",
    "shirt",
    "sneaker",
    "bag",
    "ankle boot",
)
CATALOG = {
    "dry-bean": CatalogEntry(
        "Class",
        "Koklu and Özkan 2020, UCI data set 602, CC BY 4.0",
        PublishedZip(
            "dry-bean",
            "Dry_Bean_Dataset.arff",
            "https://archive.ics.uci.edu/static/public/602/dry+bean+dataset.zip",
            "0a64eff5be87f48c3dbbfc0a12a56c5d5b5167ef8e61cd45d69b3e7c7130c06f",
        ),
    ),
    "fashion-mnist": CatalogEntry(
        TARGET,
        "Xiao, Rasul and Vollgraf 2017, Zalando, MIT licence",
        TorchvisionSet("fashion-mnist", "FashionMNIST", FASHION_MNIST_CLASSES),
    ),
    "mnist": CatalogEntry(
        TARGET, "LeCun, Cortes and Burges", TorchvisionSet("mnist", "MNIST", tuple("0123456789"))
    ),
    "breast-cancer": _build_scikit_learn_entry(
        "load_breast_cancer", "Wolberg, Street and Mangasarian 1995, UCI"
    ),
    "diabetes": _build_scikit_learn_entry(
        "load_diabetes", "Efron, Hastie, Johnstone and Tibshirani 2004"
    ),
    "digits": _build_scikit_learn_entry("load_digits", "Alpaydin and Kaynak 1998, UCI"),
    "iris": _build_scikit_learn_entry("load_iris", "Fisher 1936"),
    "wine": _build_scikit_learn_entry("load_wine", "Forina and others 1991, UCI"),
    **{name: _build_synthetic_entry(problem) for name, problem in synthetic.SYNTHETIC.items()},
}
