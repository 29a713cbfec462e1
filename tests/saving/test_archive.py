"""Failed saves, and files that are not what they should be."""

import contextlib
import io
import json
import os
import pickle
import stat
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest
from numpy.lib import format as npy
from numpy.testing import assert_array_equal

import fastapprox as fa

SAMPLES = Path(__file__).with_name("version1")


@pytest.fixture
def post():
    return fa.load(SAMPLES / "logistic_full.npz")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "post.npz"


def opened(sample):
    with np.load(SAMPLES / f"{sample}.npz") as file:
        arrays = dict(file)
    return json.loads(arrays.pop("header").tobytes()), arrays


def write(path, header, arrays, save=np.savez):
    save(path, header=np.frombuffer(json.dumps(header).encode(), np.uint8), **arrays)


@pytest.mark.parametrize("failure", [OSError("disk full"), KeyboardInterrupt()])
def test_a_failed_save_leaves_the_old_file_whole(post, path, monkeypatch, failure):
    def fail(descriptor):
        raise failure

    path.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(type(failure)):
        post.save(path)
    assert path.read_bytes() == b"old" and list(path.parent.iterdir()) == [path]


def test_the_path_is_taken_as_given(post, tmp_path):
    target, link = tmp_path / ("m" * 250), tmp_path / "latest"
    target.touch(0o600)
    link.symlink_to(target)
    post.save(str(link))
    assert link.is_symlink() and stat.S_IMODE(target.stat().st_mode) == 0o600
    assert_array_equal(fa.load(target).mean, post.mean)
    with pytest.raises(FileNotFoundError, match=r"nowhere.post\.npz'$"):
        post.save(tmp_path / "nowhere" / "post.npz")
    with pytest.raises(ValueError, match="not a regular file"):
        post.save(tmp_path)
    with pytest.raises(TypeError, match="path must be"):
        post.save(io.BytesIO())
    with pytest.raises(FileNotFoundError):
        fa.load(tmp_path / "absent.npz")


def test_a_file_cut_anywhere_is_called_truncated(path):
    whole = (SAMPLES / "logistic_full.npz").read_bytes()
    for size in [0, 2, *range(4, len(whole), 97), len(whole) - 1]:
        path.write_bytes(whole[:size])
        with pytest.raises(ValueError, match="truncated or damaged"):
            fa.load(path)


def test_a_changed_byte_is_found_or_harmless(post, path):
    whole = (SAMPLES / "logistic_full.npz").read_bytes()
    for at in range(0, len(whole), 11):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :])
        with contextlib.suppress(ValueError):
            found = fa.load(path)
            assert str(found) == str(post)
            assert_array_equal(found.cov, post.cov)


@pytest.mark.parametrize(
    "make",
    [
        lambda file: file.write(b"x,y\n1,2\n"),
        lambda file: pickle.dump({"mean": 1}, file),
        lambda file: np.save(file, np.ones(3)),
        lambda file: np.savez(file, mean=np.ones(3)),
        lambda file: np.savez(file, header=np.array(["x", "y"])),
        lambda file: np.savez(file, header=np.array([{}])),
        lambda file: write(file, {"format": "other", "version": 1}, {}),
    ],
)
def test_foreign_files(path, make):
    with path.open("wb") as file:
        make(file)
    with pytest.raises(ValueError, match="not a fastapprox file"):
        fa.load(path)


def test_a_newer_version(path):
    write(path, {"format": "fastapprox.posterior", "version": 4}, {})
    with pytest.raises(ValueError, match=r"version 4, from a newer fastapprox.*upgrade"):
        fa.load(path)


def test_a_huge_claim_allocates_nothing(path):
    header, arrays = opened("logistic_full")
    del arrays["a0"]
    write(path, header, arrays)
    with zipfile.ZipFile(path, "a") as archive, archive.open("a0.npy", "w") as member:
        claim = {"descr": "<f8", "fortran_order": False, "shape": (10**5, 10**5)}
        npy.write_array_header_1_0(member, claim)
    tracemalloc.start()
    with pytest.raises(ValueError, match="claims 80,000,000,000 bytes"):
        fa.load(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1e6
    write(path, header, {**arrays, "a0": np.zeros(10**6)}, np.savez_compressed)
    with pytest.raises(ValueError, match="claim more bytes than the file has"):
        fa.load(path)


def test_nothing_is_unpickled_or_evaluated(path):
    header, arrays = opened("logistic_formula")
    write(path, header, {**arrays, "a0": np.array([{}])})
    with pytest.raises(ValueError, match="object values, not numbers"):
        fa.load(path)
    write(path, json.loads(json.dumps(header).replace('"clip"', '"load"')), arrays)
    with pytest.raises(ValueError, match="'load' is not a function that formulas can store"):
        fa.load(path)


@pytest.mark.parametrize("sample", sorted(path.stem for path in SAMPLES.glob("*.npz")))
def test_an_array_of_the_wrong_size_never_reaches_a_kernel(path, sample):
    header, arrays = opened(sample)
    free = header["posterior"]["history"], header["posterior"]["predictor"].get("weight_sds")
    for name, array in arrays.items():
        if name not in free and array.ndim:
            write(path, header, {**arrays, name: np.concatenate([array] * 8)})
            with pytest.raises(ValueError, match="damaged"):
                fa.load(path)


def test_a_sparse_index_out_of_range(path):
    header, arrays = opened("softmax_implicit")
    arrays[header["posterior"]["form"]["rows"]["matrix"]["columns"]][0] = 10**9
    write(path, header, arrays)
    with pytest.raises(ValueError, match="damaged"):
        fa.load(path)


def test_a_missing_field_is_named(path):
    header, arrays = opened("density")
    del header["posterior"]["method"]
    write(path, header, arrays)
    with pytest.raises(ValueError, match="lacks 'method'"):
        fa.load(path)


def test_the_other_byte_order(post, path):
    header, arrays = opened("logistic_full")
    write(path, header, {k: v.astype(v.dtype.newbyteorder()) for k, v in arrays.items()})
    assert_array_equal(fa.load(path).predict(np.eye(4)), post.predict(np.eye(4)))
