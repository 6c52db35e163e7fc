"""Finding the image file that a table's cell names."""

import posixpath
from collections import defaultdict
from dataclasses import dataclass
from unicodedata import normalize

from heldout_core.file_suffixes import IMAGE_SUFFIX


@dataclass(frozen=True)
class PathIndex:
    """Finds files by the end of their path, with or without the extension, ignoring case."""

    paths_by_key: dict[str, list[str]]
    directory_names: set[str]
    size: int

    @classmethod
    def from_paths(cls, paths: list[str]) -> PathIndex:
        paths_by_key = defaultdict(list)
        for path in paths:
            for key in _list_path_suffixes(path):
                paths_by_key[key].append(path)
                paths_by_key[IMAGE_SUFFIX.sub("", key)].append(path)
        directory_names = {key.partition("/")[0] for key in paths_by_key if "/" in key}
        return cls(dict(paths_by_key), directory_names, len(paths))

    def find_paths(self, name: str, table_path: str) -> list[str]:
        """The files that `name` may mean in the table at `table_path`."""
        paths = self._match_longest_suffix(name)
        if len(paths) < 2:
            return paths
        relative_path = posixpath.normpath(posixpath.join(posixpath.dirname(table_path), name))
        if relative_path in paths:
            return [relative_path]
        # `train.csv` means the files in `train/`, and `train/metadata.csv` too.
        for directory in posixpath.splitext(table_path)[0], posixpath.dirname(table_path):
            if nested_paths := [path for path in paths if path.startswith(f"{directory}/")]:
                return nested_paths
        return paths

    def _match_longest_suffix(self, name: str) -> list[str]:
        """`name` may start with directories of another machine."""
        omitted_directory = None
        for key in _list_path_suffixes(name):
            if key in self.paths_by_key:
                # A missing `cat/1.jpg` is not `dog/1.jpg`.
                is_other_file = omitted_directory in self.directory_names
                return [
                    path
                    for path in self.paths_by_key[key]
                    if not is_other_file or path.count("/") == key.count("/")
                ]
            omitted_directory = key.partition("/")[0]
        return []


def _list_path_suffixes(path: str) -> list[str]:
    """`a/b.png` and `b.png` for `a/b.png`."""
    names = normalize("NFC", path).strip().replace("\\", "/").casefold().split("/")
    return ["/".join(names[start:]) for start in range(len(names))]
