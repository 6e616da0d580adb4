"""Public data that lies beside the checkout. Tests that need it skip without it."""

from pathlib import Path

import pytest

SHARED = Path(__file__).parents[2] / "shared"
DATA = SHARED / "data"
needs_shared = pytest.mark.skipif(not DATA.is_dir(), reason="needs the public test data in ../shared/data")
