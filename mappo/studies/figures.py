"""What all figures of a report share: the style, the fonts, and the file formats."""

import warnings
from collections.abc import Callable, Sequence
from io import BytesIO
from typing import Any

import matplotlib as mpl
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, fontManager, get_font
from matplotlib.text import Text

from mappo.errors import MappoWarning
from mappo.studies.plot_style import SCREEN_WIDTH, PlotStyle

# Okabe and Ito's colours, which people with a colour deficiency can tell apart, but for the yellow.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#222222")
STYLE: Any = {
    "text.parse_math": False,  # a $ in a name is a $
    "text.usetex": False,
    "pdf.fonttype": 42,  # TrueType, as publishers refuse Type 3
    "pdf.use14corefonts": False,  # which would not be embedded
    "savefig.bbox": "standard",  # the figure keeps its width
    "font.size": 10,
    "figure.constrained_layout.w_pad": 0.1,
    "figure.constrained_layout.h_pad": 0.06,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#555555",
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#E6E6E6",
    "xtick.color": "#555555",
    "ytick.color": "#555555",
    "legend.frameon": False,
    "legend.fontsize": 9,
    "svg.hashsalt": "mappo",  # the same runs give the same file
}
UNDATED: Any = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}


def file_of(make: Callable[[], Figure], plot: PlotStyle) -> bytes:
    file = BytesIO()
    sizes: dict[str, float] = {"font.size": plot.font, "legend.fontsize": plot.font - 1}
    sizes |= {"figure.constrained_layout.w_pad": 0.05} if plot.width < SCREEN_WIDTH else {}
    with mpl.rc_context(STYLE | sizes):
        figure = make()
        _find_fonts(figure.findobj(Text), plot.kind)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")
            dpi = 160 * max(1, SCREEN_WIDTH / plot.width)
            figure.savefig(file, format=plot.kind, dpi=dpi, metadata=UNDATED.get(plot.kind))
    return file.getvalue()


def _find_fonts(texts: Sequence[Text], kind: str) -> None:
    """Add installed fonts for the characters that matplotlib's own lacks, such as Chinese ones."""
    families = list(mpl.rcParams["font.family"])
    missing = {x for text in texts for x in text.get_text() if x.isprintable()}
    missing -= _covered(findfont(FontProperties()), missing)
    offers = _offers(missing) if missing else []
    for truetype, name, covered in sorted(offers, key=lambda x: (not x[0], -len(x[2]), x[1])):
        if covered & missing:
            families.append(name)
            missing -= covered
            if kind == "pdf" and not truetype:
                _warn(f"The font {name} is not TrueType, and a strict PDF reader may refuse it.")
    for text in texts:
        text.set_fontfamily(families)
    if missing:
        _warn(f"matplotlib knows no font with {''.join(sorted(missing))[:20]}, and draws boxes.")


def _offers(wanted: set[str]) -> list[tuple[bool, str, set[str]]]:
    """Each plain font with some of the characters: whether it is TrueType, its name, and those."""
    offers = []
    for font in fontManager.ttflist:
        plain = font.style == "normal" and font.weight == 400 and "Last Resort" not in font.name
        if plain and (covered := _covered(font.fname, wanted)):
            profile = get_font(font.fname).get_sfnt_table("maxp")
            offers.append((bool(profile and profile["version"][0] == 1), font.name, covered))
    return offers


def _warn(problem: str) -> None:
    cure = f"Install a TrueType font for this script, and delete {mpl.get_cachedir()}/fontlist*."
    warnings.warn(f"{problem} {cure}", MappoWarning, stacklevel=1)


def _covered(file: str, characters: set[str]) -> set[str]:
    try:
        font = get_font(file)
    except (OSError, RuntimeError):  # it was removed after matplotlib listed it
        return set()
    return {x for x in characters if font.get_char_index(ord(x))}
