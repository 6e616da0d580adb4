"""Colours for classes and models."""

# Okabe and Ito's, which colour-blind readers can tell apart, with two more in place of their pale yellow
COLOURS = (
    *("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00"),
    *("#56b4e9", "#000000", "#8c8c8c", "#7b2d8e", "#6b4a12"),
)

# For tissue patterns, which come in order of their evidence. Neighbours differ in hue, and every eighth in lightness.
PATTERN_COLOURS = (
    *("#e31a1c", "#ffd500", "#8e24aa", "#ff7f00", "#00b050", "#ff4fc3", "#1565ff", "#00d5d5"),
    *("#7a0a0a", "#8a7a00", "#3d0a66", "#8b4a14", "#0a4f24", "#9c1460", "#0a2470", "#0a7078"),
    *("#ff9e94", "#fff59d", "#c9a0f0", "#ffc680", "#a5ea8c", "#7d7d7d", "#8fb8ff", "#1a1a1a"),
)
