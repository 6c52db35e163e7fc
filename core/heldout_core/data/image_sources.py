"""Fetching the built-in image sets through torchvision."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from filelock import FileLock

from heldout_core.errors import Unavailable
from heldout_core.readers.images import Images
from heldout_core.settings import Settings


@dataclass(frozen=True)
class TorchvisionSet:
    name: str
    torchvision_class: str
    classes: tuple[str, ...]

    def __call__(self, settings: Settings) -> Images:
        """Fetch in a subprocess, since importing torch would permanently grow the API's memory."""
        with (
            FileLock(settings.home / "downloads" / f"{self.name}.lock"),
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
        ):
            try:
                return pool.submit(self.fetch_images, settings).result()
            except (OSError, RuntimeError, EOFError) as error:
                raise Unavailable(
                    f"'{self.name}' could not be fetched: {' '.join(str(error).split())[:300]}. "
                    f"Try again, or put the publisher's four .gz files in {self.name}/ under a "
                    "directory that HELDOUT_DATASETS lists.",
                    "dataset",
                ) from error

    def fetch_images(self, settings: Settings) -> Images:
        from torchvision import datasets

        dataset_class = getattr(datasets, self.torchvision_class)
        archives = [name for name, _checksum in dataset_class.resources]
        candidate_directories = (
            directory / self.name for directory in settings.dataset_directories
        )
        local_directory = next(
            (
                directory
                for directory in candidate_directories
                if all((directory / name).is_file() for name in archives)
            ),
            None,
        )
        # Use a new directory, since torchvision would reuse the partial files of an interrupted
        # attempt.
        with TemporaryDirectory(dir=settings.home) as root:
            # torchvision does not verify extracted files. Debian's repacked archives have other
            # checksums.
            raw_directory = Path(root, self.torchvision_class, "raw")
            raw_directory.mkdir(parents=True)
            for name in archives if local_directory else ():
                datasets.utils.extract_archive(f"{local_directory}/{name}", raw_directory)
            train, test = (
                dataset_class(root, train=is_train, download=not local_directory)
                for is_train in (True, False)
            )
        return Images(
            np.concatenate([train.data.numpy(), test.data.numpy()]),
            np.concatenate([train.targets.numpy(), test.targets.numpy()]),
            list(self.classes),
            len(train),
        )
