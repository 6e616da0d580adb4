"""What the image ships is what the tests run on."""

import platform
import re
import sys
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.lock import PROJECT, ROOT, locked_versions, needed_versions, requirements_of

IS_LIKE_THE_IMAGE = (sys.version_info[:2], platform.system(), platform.machine()) == ((3, 11), "Linux", "x86_64")
IS_MADE_BY_MAKE = Path(sys.prefix, ".installed-dev").exists()


@pytest.mark.skipif(not (IS_LIKE_THE_IMAGE and IS_MADE_BY_MAKE), reason="needs `make test`, on the image's platform")
def test_these_tests_run_on_exactly_what_is_locked():
    assert needed_versions() == locked_versions()


def test_the_image_and_make_both_install_from_the_lock():
    installs = re.findall(r"pip install.*--editable.*", (ROOT / "Makefile").read_text())
    assert installs and all("--constraint requirements.lock" in line for line in installs)
    assert "pip install --requirement requirements.lock" in (ROOT / "Dockerfile").read_text()


def test_the_lock_has_every_dependency_at_a_version_that_is_allowed():
    locked = locked_versions()
    for requirement in map(Requirement, PROJECT["dependencies"]):
        assert locked[canonicalize_name(requirement.name)] in requirement.specifier


def test_no_test_tool_holds_a_package_below_its_locked_version():
    locked = locked_versions()
    tools = [tool for tool in metadata.distributions() if canonicalize_name(tool.name) not in locked]
    held = [
        f"{tool.name} needs {requirement}"
        for tool in tools
        for requirement in requirements_of(tool)
        for bound in requirement.specifier
        if bound.operator in ("<", "<=") and not bound.contains(locked.get(canonicalize_name(requirement.name), "0"))
    ]
    assert held == []
