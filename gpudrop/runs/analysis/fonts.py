"""Fonts for a run's name, in whatever script. Matplotlib's own has no Chinese, Japanese or Korean."""

from contextlib import suppress

from matplotlib import font_manager, rcParams


def families_for(text: str) -> list[str] | None:
    """The usual font, and then any of the system's that the text needs. None if some character is in none."""
    families = list(rcParams["font.family"])
    lacking = {*map(ord, text)} - _characters(font_manager.findfont(font_manager.FontProperties()))
    # Matplotlib's own list is made once, and would miss a font that was installed because we asked for it.
    paths = font_manager.findSystemFonts() if lacking else []
    for path in sorted(
        paths, key=lambda path: ("sans" not in path.lower(), "regular" not in path.lower(), path)
    ):
        with suppress(OSError, RuntimeError):  # a damaged font, or one of bitmaps
            if "lastresort" not in path.lower() and (
                found := lacking & _characters(path)
            ):  # which has only boxes
                font_manager.fontManager.addfont(path)
                families.append(font_manager.get_font(path).family_name)
                if not (lacking := lacking - found):
                    break
    return None if lacking else families


def _characters(path: str) -> set[int]:
    return set(font_manager.get_font(path).get_charmap())
