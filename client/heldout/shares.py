"""The client's calls for administrators: sharing a data set, and following its users."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import httpx

from heldout.connection import Connection, Json, build_path
from heldout.frames import make_frame
from heldout.served_model import Format

if TYPE_CHECKING:
    import pandas as pd


class ShareCalls:
    """A base class of `Client`. Every call requires an administrator's token."""

    connection: Connection

    def share(self, dataset_id: str, **terms: Any) -> Json:
        """Share a data set, or change the terms that are named.

        They are `target`, `task`, `split`, `max_looks`, `users`, `test_features`,
        `released_columns` and `hide_test_scores`.
        """
        return dict(self._request_dataset("PUT", dataset_id, "share", json=terms).json())

    def unshare(self, dataset_id: str) -> None:
        self._request_dataset("DELETE", dataset_id, "share")

    def roster(self, dataset: str | None = None, every_look: bool = False) -> pd.DataFrame:
        """Each user's runs and looks, with the champion and its scores."""
        return make_frame(self.fetch_roster("json", dataset, every_look).json())

    def fetch_roster(self, format: Format, dataset: str | None, every_look: bool) -> httpx.Response:
        query = {"format": format, "looks": "all" if every_look else "latest", "dataset": dataset}
        return self.connection.request("GET", "/v1/roster", params=query)

    def leaderboard(self, dataset_id: str, metric: str = "loss") -> pd.DataFrame:
        """Rank each user's latest champion. `attrs` has `metric`, `positive` and `notes`."""
        leaderboard = self.fetch_leaderboard("json", dataset_id, metric).json()
        frame = make_frame(leaderboard.pop("rows"))
        frame.attrs = leaderboard
        return frame

    def fetch_leaderboard(self, format: Format, dataset_id: str, metric: str) -> httpx.Response:
        query = {"format": format, "metric": metric}
        return self._request_dataset("GET", dataset_id, "leaderboard", params=query)

    def release_scores(self, dataset_id: str) -> Json:
        """Show a share's users the test scores that `hide_test_scores` has hidden."""
        return dict(self._request_dataset("POST", dataset_id, "score-release").json())

    def save_reports(
        self, dataset_id: str, path: str | os.PathLike[str], every_run: bool = False
    ) -> Path:
        """Save a zip with a report of each user of a share, or of each of their runs."""
        query = {"runs": "all" if every_run else "latest"}
        content = self._request_dataset("GET", dataset_id, "reports", params=query).content
        Path(path).write_bytes(content)
        return Path(path)

    def _request_dataset(
        self, method: str, dataset_id: str, resource: str, **options: Any
    ) -> httpx.Response:
        path = f"{build_path('datasets', dataset_id)}/{resource}"
        return self.connection.request(method, path, **options)
