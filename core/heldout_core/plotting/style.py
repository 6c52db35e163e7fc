"""The matplotlib style that all plots share."""

import re
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from matplotlib.font_manager import findSystemFonts, fontManager

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]
GUIDE_COLOUR = "#777777"
MARKERS = "os^Dv<>"
RC_PARAMS = {
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "font.size": 9,
    "grid.color": "#E6E6E6",
    "legend.edgecolor": "none",
    "legend.fontsize": 8,
    "svg.fonttype": "none",
    "svg.hashsalt": "heldout",
    # Column and class names are plain text, even if they contain dollar signs.
    "text.parse_math": False,
}
# CJK fonts of Linux, macOS and Windows, each with the prefix of its file name.
CHINESE_FONTS = {
    "Noto Sans CJK SC": "NotoSansCJK-Regular",
    "Noto Sans CJK JP": "NotoSansCJK-Regular",
    "WenQuanYi Micro Hei": "wqy-microhei",
    "PingFang SC": "PingFang",
    "Hiragino Sans GB": "Hiragino Sans GB",
    "Microsoft YaHei": "msyh.",
}
_EAST_ASIAN = re.compile("[\u2e80-\ud7ff\uf900-\uffef\U00020000-\U0003ffff]")


def get_style(text: str) -> Any:
    """Return the rcParams. A fallback font slows every label, so only CJK `text` gets one."""
    fallback = find_chinese_fonts()[:1] if _EAST_ASIAN.search(text) else []
    return RC_PARAMS | {"font.family": ["DejaVu Sans", *fallback, "sans-serif"]}


@cache
def find_chinese_fonts() -> list[str]:
    if not CHINESE_FONTS.keys() & fontManager.get_font_names():
        # matplotlib lists the system's fonts once, and misses those that are installed later.
        for path in findSystemFonts():
            if Path(path).name.startswith(tuple(CHINESE_FONTS.values())):
                with suppress(OSError, RuntimeError):
                    fontManager.addfont(path)
    return [name for name in CHINESE_FONTS if name in fontManager.get_font_names()]
