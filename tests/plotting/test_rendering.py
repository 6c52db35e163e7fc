import io
import logging
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.image import imread

from heldout_core.plotting.labels import shorten_labels
from heldout_core.plotting.layout import Layout
from heldout_core.plotting.plots import Bars, Curves, Line, Matrix, Plot
from heldout_core.plotting.rendering import render_plot
from heldout_core.plotting.style import find_chinese_fonts
from tests.support import require


def make_bars(label):
    return Bars(x_label="rows", labels=[label], series={"rows": [1]})


def render_pixels(*panels):
    return imread(io.BytesIO(render_plot(Plot(title="", panels=panels), "png")))[..., :3]


def test_chinese_labels_render_without_missing_glyphs(caplog):
    require(find_chinese_fonts(), "a Chinese font, such as fonts-wqy-microhei")
    with caplog.at_level(logging.WARNING):
        assert not np.array_equal(
            render_pixels(make_bars("大豆")), render_pixels(make_bars("小麦"))
        )
    assert caplog.records == []


def test_log_axes_have_plain_numbers_and_faint_lines_no_markers():
    line = Line(label="", x=[0.01, 1, 100], y=[0.001, 0, 1000], faint=True)
    curves = Curves(x_label="x", y_label="y", lines=[line], log_x=True, log_y=True)
    image = render_plot(Plot(title="t", panels=[curves]), "svg")
    assert {"0.001", "100", "1000"} <= set(ElementTree.fromstring(image).itertext())
    assert b"stroke-opacity: 0.3" in image
    assert b"mathdefault" not in image


def test_panel_crops_cover_all_rendered_pixels():
    names = ["a long name of a class", "b"]
    curves = Curves(x_label="x", y_label="y", lines=[Line(label="l", x=[1, 2], y=[1e5, 2e5])])
    panels = [make_bars(names[0]), Matrix(title="m", labels=names, counts=[[9, 1], [2, 8]]), curves]
    image = render_pixels(*panels).copy()
    for crop in Layout.from_plot(Plot(title="", panels=panels)).get_crops():
        x, y, width, height = (round(150 * inches) for inches in crop)
        image[y : y + height, x : x + width] = 1
    assert image.min() == 1


def list_texts(*panels):
    root = ElementTree.fromstring(render_plot(Plot(title="", panels=panels), "svg"))
    return [text for text in root.itertext() if text.strip()]


@given(st.lists(st.text("ab\n", max_size=3).map(lambda text: f"{'x' * 40}{text}{'y' * 40}")))
def test_shortened_labels_are_equal_only_if_the_labels_are(labels):
    shortened = shorten_labels(labels, 14)
    assert len(set(shortened)) == len(set(labels)) == len(set(zip(labels, shortened, strict=True)))
    assert all(len(label) <= 14 and label.isprintable() for label in shortened)


@pytest.mark.parametrize("suffix", ["", " of the survey" * 8])
def test_every_panel_kind_shows_where_long_names_differ(suffix):
    names = [f"{'satisfaction with the ' * 5}{word}{suffix}" for word in ("price", "staff")]
    lines = [Line(label=name, x=[1], y=[1]) for name in names]
    for panels in (
        [Bars(x_label="", labels=names, series={"rows": [1, 2]})],
        [Bars(x_label="", labels=["a"], series={name: [1] for name in names})],
        [Matrix(title="", labels=names, counts=[[1, 0], [0, 1]])],
        [Curves(x_label="", y_label="", lines=lines)],
        [Curves(x_label=name, y_label="", lines=[]) for name in names],
    ):
        text = " ".join(list_texts(*panels))
        assert "price" in text
        assert "staff" in text


def test_large_ticks_have_no_separate_exponent():
    texts = list_texts(Bars(x_label="price", labels=["a"], series={"error": [4e6]}))
    assert "2M" in texts
    assert "1e6" not in texts
