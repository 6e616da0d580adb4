"""Prints requirements.lock: what wsipipe needs, at the versions that this environment has."""

import tomllib
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
HEADING = "# What the image ships and the tests run on, for Python 3.11 on x86-64 Linux. `make lock` renews it."


def requirements_of(distribution, extra=""):
    stated = map(Requirement, distribution.requires or ())
    return [one for one in stated if not one.marker or one.marker.evaluate({"extra": extra})]


def needed_versions():
    versions, seen, waiting = {}, set(), list(map(Requirement, PROJECT["dependencies"]))
    while waiting:
        requirement = waiting.pop()
        name = canonicalize_name(requirement.name)
        distribution = metadata.distribution(name)
        versions[name] = distribution.version
        for extra in {"", *requirement.extras}:
            if (name, extra) not in seen:
                seen.add((name, extra))
                waiting += requirements_of(distribution, extra)
    return versions


def locked_versions():
    lines = (ROOT / "requirements.lock").read_text().splitlines()
    return dict(line.split("==") for line in lines if not line.startswith("#"))


if __name__ == "__main__":
    print(HEADING, *(f"{name}=={version}" for name, version in sorted(needed_versions().items())), sep="\n")
