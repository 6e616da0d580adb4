"""Write a made study for docs/publishing.md: features/, clinical.csv, and the same for an outside/ cohort.

Nothing in it is real. A slide's features reflect a hidden severity, on which every outcome depends, as it does on age.
"""

import argparse
import csv
from pathlib import Path

import h5py
import numpy as np

WIDTH, PATCHES_ACROSS, PATCH_PX = 32, 8, 256


def write_cohort(folder: Path, patients: int, prefix: str = "P", seed: int = 0) -> None:
    """Every fourth patient has two slides, and every tenth no age."""
    rng, rows = np.random.default_rng(seed), []
    (folder / "features").mkdir(parents=True, exist_ok=True)
    for number in range(patients):
        severity, age, case_id = rng.normal(), round(rng.normal(62, 10)), f"{prefix}{number:04d}"
        risk = severity + (age - 62) / 15
        lived, followed = 40 * rng.exponential() / np.exp(risk), rng.uniform(12, 96)
        clinical = {
            "age": "" if number % 10 == 9 else age,
            "sex": rng.choice(["female", "male"]),
            "label": "recurred" if risk + rng.normal(0, 0.4) > 0 else "cured",
            "grade": ("low", "middle", "high")[np.searchsorted([-0.5, 0.5], severity + rng.normal(0, 0.3))],
            "TP53": "mutant" if severity + rng.normal() > 0 else "wildtype",
            "KRAS": rng.choice(["mutant", "wildtype"]),
            "months": round(min(lived, followed), 1),
            "dead": int(lived <= followed),
        }
        for part in "ab"[: 2 if number % 4 == 0 else 1]:
            write_slide(folder / "features" / f"{case_id}-{part}.h5", severity, rng)
            rows.append({"slide_id": f"{case_id}-{part}", "case_id": case_id, **clinical})
    with (folder / "clinical.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)


def write_slide(path: Path, severity: float, rng: np.random.Generator) -> None:
    """The more severe, the more of its patches are tumour."""
    features = rng.normal(size=(PATCHES_ACROSS**2, WIDTH)) + 0.2 * rng.normal(size=WIDTH)
    is_tumour = rng.random(len(features)) < 1 / (1 + np.exp(1 - severity))
    features[is_tumour, :4] += 3
    with h5py.File(path, "w") as file:
        file["features"] = features.astype(np.float32)
        file["coords"] = PATCH_PX * np.indices((PATCHES_ACROSS, PATCHES_ACROSS)).reshape(2, -1).T


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    write_cohort(arguments.folder, 200)
    write_cohort(arguments.folder / "outside", 60, "X", seed=1)
