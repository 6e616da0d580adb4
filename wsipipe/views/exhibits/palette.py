"""Colours for classes and models."""

# Okabe and Ito's, which colour-blind readers can tell apart, with two more in place of their pale yellow
COLOURS = (
    *("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00"),
    *("#56b4e9", "#000000", "#8c8c8c", "#7b2d8e", "#6b4a12"),
)
