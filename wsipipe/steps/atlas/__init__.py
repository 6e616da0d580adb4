"""The atlas of a cohort: its tissue patterns, and what a model makes of them."""
