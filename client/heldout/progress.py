"""A progress bar that works in a terminal and in a notebook."""

import math
import shutil
import sys
from collections.abc import Iterable

from heldout.connection import Event, Json

BAR_FORMAT = "{n}/{total_fmt} fits |{bar:20}| {elapsed}{postfix}"


def follow_events(events: Iterable[Event], show_bar: bool | None) -> None:
    """Consume all events. By default, show the bar only in a terminal or a notebook."""
    if show_bar is None:
        show_bar = sys.stderr.isatty() or "ipykernel" in sys.modules
    if not show_bar:
        for _ in events:
            pass
        return
    from tqdm import tqdm

    time_text = epoch_text = ""
    # tqdm would draw nothing on a terminal that reports a size of zero, as in some containers.
    width, height = shutil.get_terminal_size()
    with tqdm(total=1, bar_format=BAR_FORMAT, ncols=width - 1, nrows=height, miniters=0) as bar:
        for _, kind, data in events:
            if kind == "epochs":
                epoch_text = _format_epoch(data["epochs"][-1])
            elif kind == "progress":
                image_text = _format_image_progress(data)
                time_text = _format_remaining_time(data["seconds_left"])
                epoch_text = epoch_text if data["state"] == "running" else ""
                bar.total = data["fits_planned"]
                bar.set_postfix_str(
                    ", ".join(filter(None, [image_text, time_text, epoch_text])), refresh=False
                )
                bar.update(data["fits_done"] - bar.n)


def _format_image_progress(progress: Json) -> str:
    """Events that release 0.1.0 stored have no image counts."""
    done_count = progress.get("images_done", 0)
    image_count = progress.get("images_planned", 0)
    return f"encoding images: {done_count:,}/{image_count:,}" if done_count < image_count else ""


def _format_remaining_time(seconds: float | None) -> str:
    if not seconds:
        return ""
    return f"{math.ceil(seconds)} s left" if seconds < 90 else f"{round(seconds / 60)} min left"


def _format_epoch(row: Json) -> str:
    loss = row.get("validation_loss") or row.get("stopping_loss") or row["running_loss"]
    return f"epoch {row['epoch']}" + (f", loss {loss:.4g}" if loss else "")
