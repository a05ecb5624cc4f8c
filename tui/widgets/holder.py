"""Holds other widgets, which cover it."""

from textual.widget import Widget


class Holder(Widget):
    # Spares Textual the drawing of lines that no one sees.
    BLANK = True
