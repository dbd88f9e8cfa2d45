"""The decorators that JIT-compile kernels with Numba, and their on-disk cache."""

import ast
import hashlib
import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, cast, overload

import numba
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.extending import register_jitable
from numpy.typing import NDArray

Array = NDArray[Any]

# These flags allow reductions to be vectorized. Full fastmath would also assume that no value
# is NaN or infinite.
_JIT_OPTIONS = {"fastmath": {"reassoc", "contract", "nsz"}, "error_model": "numpy"}


@overload
def kernel[F: Callable[..., Any]](function: F, /) -> F: ...
@overload
def kernel[F: Callable[..., Any]](*, allocates: bool) -> Callable[[F], F]: ...
def kernel(function: Any = None, /, *, allocates: bool = True) -> Any:
    """Compile a function that Python calls. It releases the GIL and is cached on disk.

    With `allocates=False` it can neither create nor return arrays, and reference counting is off:
    it uses atomic operations, on which threads that share an array would contend.
    """
    if function is None:
        return partial(kernel, allocates=allocates)
    compiled = numba.njit(function, nogil=True, _nrt=allocates, **_JIT_OPTIONS)
    with suppress(RuntimeError):  # no writable cache directory: compile in each process
        compiled._cache = _DependencyAwareCache(function)
    return compiled


def inline[F: Callable[..., Any]](function: F) -> F:
    """Compile a function into the kernels that call it. It cannot create or return arrays."""
    return cast(F, register_jitable(forceinline=True, _nrt=False, **_JIT_OPTIONS)(function))


class _DependencyAwareCache(FunctionCache):  # type: ignore[misc]
    """Numba's cache, extended to detect changes in imported files and to tolerate corruption."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        source_hash = _hash_source_with_imports(Path(inspect.getfile(function)))
        self._cache_file = IndexDataCacheFile(
            self.cache_path, self._impl.filename_base, source_hash
        )

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            return super().load_overload(signature, context)
        except Exception:  # unpickling a corrupt file can raise almost any exception
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: Any, result: Any) -> None:
        with suppress(Exception):  # a full disk, or a corrupt index that could not be replaced
            super().save_overload(signature, result)


@cache
def _hash_source_with_imports(source_path: Path) -> bytes:
    """Return a hash of a file and of the sibling files that it imports, transitively."""
    source_code = source_path.read_bytes()
    sibling_paths = (
        source_path.with_name(f"{name}.py") for name in sorted(_find_imported_names(source_code))
    )
    import_hashes = [
        _hash_source_with_imports(path)
        for path in sibling_paths
        if path != source_path and path.is_file()
    ]
    return hashlib.sha256(b"".join([source_code, *import_hashes])).digest()


def _find_imported_names(source_code: bytes) -> set[str]:
    statements = [node for node in ast.parse(source_code).body if isinstance(node, ast.ImportFrom)]
    modules = {(statement.module or "").rpartition(".")[2] for statement in statements}
    package_imports = [statement for statement in statements if "." not in (statement.module or "")]
    return modules | {alias.name for statement in package_imports for alias in statement.names}
