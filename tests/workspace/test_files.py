import errno

import h5py
import numpy as np
import pytest
from msgspec.structs import replace
from xxhash import xxh3_64_hexdigest

from wsipipe import WsipipeError, resources
from wsipipe.workspace.arrays import Header, read_header, write_arrays
from wsipipe.workspace.batch import in_shard
from wsipipe.workspace.files import atomic


def test_arrays_are_plain_hdf5_and_a_cut_or_stale_file_is_not_fresh(tmp_path):
    path, coords, features = tmp_path / "a.h5", np.arange(10).reshape(5, 2), np.ones((5, 3000), np.float16)
    header = Header(key="k" * 3000, patch_count=5, patch_size_level0=512)
    write_arrays(path, header, {"features": features, "coords": coords})
    with h5py.File(path) as file:
        np.testing.assert_array_equal(file["coords"], coords)
        np.testing.assert_array_equal(file["features"], features)
        assert file["coords"].attrs["patch_size_level0"] == 512
    checksums = {"features": xxh3_64_hexdigest(features.tobytes()), "coords": xxh3_64_hexdigest(coords.tobytes())}
    assert read_header(path, Header, header.key) == replace(header, checksums=checksums)
    assert read_header(path, Header, "another key") is None
    path.write_bytes(path.read_bytes()[:-1])
    assert read_header(path, Header) is None


def test_a_newer_format_is_refused_and_not_recomputed(tmp_path):
    write_arrays(
        tmp_path / "a.h5",
        Header(format_version=99, key="", patch_count=0, patch_size_level0=1),
        {"coords": np.ones((0, 2))},
    )
    with pytest.raises(WsipipeError, match="newer wsipipe"):
        read_header(tmp_path / "a.h5", Header)


def test_a_failed_write_leaves_the_old_file_alone(tmp_path):
    (path := tmp_path / "a.csv").write_text("old")
    with pytest.raises(WsipipeError, match=r"a\.csv: Disk quota"), atomic(path) as temporary:
        temporary.write_text("half")
        raise OSError(errno.EDQUOT, "Disk quota exceeded")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_shards_partition_the_slides_and_ignore_the_other_slides():
    names = [f"slide {number}" for number in range(300)]
    shards = [in_shard(names, f"{index}/3", str) for index in range(3)]
    assert sorted(name for shard in shards for name in shard) == sorted(names)
    assert min(map(len, shards)) > 80
    assert in_shard(names[::2], "1/3", str) == [name for name in shards[1] if name in names[::2]]


def test_a_containers_limits_are_honoured(tmp_path, monkeypatch):
    (tmp_path / "job/step").mkdir(parents=True)
    files = {
        "own": "0::/job/step",
        "job/cpu.max": "250000 100000",
        "job/step/cpu.max": "max 100000",
        "job/memory.max": "1000000",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(resources, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(resources, "_OWN_CGROUP", tmp_path / "own")
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.delenv("SLURM_CPUS_PER_TASK", raising=False)
    assert (resources.cpu_allowance(), resources.memory_allowance_bytes()) == (3, 1_000_000)
