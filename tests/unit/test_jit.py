"""The on-disk cache of compiled kernels."""

import importlib
import sys

import pytest
from numba.core import caching
from warmfm_kernels import jit

INNER_SOURCE = """
from warmfm_kernels.jit import inline
@inline
def inner():
    return {value}
"""
MIDDLE_SOURCE = """
from sample.inner import inner
from warmfm_kernels.jit import inline
@inline
def middle():
    return inner()
"""
OUTER_SOURCE = """
from sample import middle
from warmfm_kernels.jit import kernel
@kernel
def outer():
    return middle.middle()
"""


@pytest.fixture
def package_directory(tmp_path, monkeypatch):
    directory = tmp_path / "sample"
    directory.mkdir()
    sources = {
        "inner": INNER_SOURCE.format(value=1),
        "middle": MIDDLE_SOURCE,
        "outer": OUTER_SOURCE,
    }
    for name, text in sources.items():
        (directory / f"{name}.py").write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(caching.config, "CACHE_DIR", "")
    return directory


def import_and_call_kernel():
    """Reimport and call the kernel. Return its result and whether it was a cache hit."""
    jit._hash_source_with_imports.cache_clear()
    for name in [name for name in sys.modules if name.partition(".")[0] == "sample"]:
        del sys.modules[name]
    outer = importlib.import_module("sample.outer").outer
    return outer(), bool(outer.stats.cache_hits)


def raise_permission_error(*_):
    raise PermissionError  # permission bits would not stop a test that runs as root


def test_only_transitive_dependency_change_recompiles(package_directory):
    assert import_and_call_kernel() == (1, False)
    (package_directory / "unrelated.py").write_text("")
    assert import_and_call_kernel() == (1, True)
    (package_directory / "inner.py").write_text(INNER_SOURCE.format(value=2))
    assert import_and_call_kernel() == (2, False)


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize("size", [0, 40])
def test_a_truncated_cache_file_is_replaced(package_directory, suffix, size):
    import_and_call_kernel()
    (file,) = package_directory.glob(f"__pycache__/*.{suffix}")
    file.write_bytes(file.read_bytes()[:size])
    assert [import_and_call_kernel(), import_and_call_kernel()] == [(1, False), (1, True)]


def test_kernels_run_without_writable_cache_directory(package_directory, monkeypatch):
    monkeypatch.setattr(caching._CacheLocator, "ensure_cache_path", raise_permission_error)
    assert [import_and_call_kernel(), import_and_call_kernel()] == [(1, False), (1, False)]


def test_kernels_run_when_corrupt_cache_cannot_be_replaced(package_directory, monkeypatch):
    import_and_call_kernel()
    next(package_directory.glob("__pycache__/*.nbi")).write_bytes(b"")
    monkeypatch.setattr(caching.IndexDataCacheFile, "_open_for_write", raise_permission_error)
    assert import_and_call_kernel() == (1, False)
