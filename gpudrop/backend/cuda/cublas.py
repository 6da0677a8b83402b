"""Matrix products through a cuBLAS handle of our own.

CuPy's products are not used: they refuse to be captured, and reset the stream, which drops the workspace.
"""

import ctypes
import weakref
from ctypes import byref, c_char_p, c_double, c_float, c_int, c_longlong, c_size_t, c_void_p
from typing import NamedTuple

from gpudrop.backend.card import Card
from gpudrop.backend.cuda import libraries
from gpudrop.backend.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, INT8, INT32, DType
from gpudrop.base.errors import DeviceError, OutOfMemoryError

_DATA_TYPES = {FLOAT32: 0, FLOAT64: 1, FLOAT16: 2, BFLOAT16: 14, INT8: 3, INT32: 10}
# The type of alpha and beta, and the compute type. 32F is true float32: TF32 needs a compute type of its own.
_COMPUTE_32F, _COMPUTE_64F, _COMPUTE_32I = (c_float, 68), (c_double, 70), (c_int, 72)
_COMPUTE_TYPES: dict[DType, tuple[type[c_float | c_double | c_int], int]] = {
    FLOAT64: _COMPUTE_64F,
    INT8: _COMPUTE_32I,
}
_DEFAULT_ALGORITHM = -1
_NO_REDUCED_PRECISION_REDUCTION = 16  # split products are summed in float32
_ALLOC_FAILED = 3
_LONGEST_SIDE = 2**31 - 1  # ctypes would wrap a longer one in silence

_PRODUCT = [c_void_p, *[c_int] * 5, c_void_p]
_MATRIX = [c_void_p, c_int, c_int]
_STACK = [*_MATRIX, c_longlong]
_SIGNATURES: dict[str, list[type]] = {
    "cublasCreate_v2": [c_void_p],
    "cublasDestroy_v2": [c_void_p],
    "cublasGetVersion_v2": [c_void_p, c_void_p],
    "cublasSetStream_v2": [c_void_p, c_void_p],
    "cublasSetWorkspace_v2": [c_void_p, c_void_p, c_size_t],
    "cublasSetMathMode": [c_void_p, c_int],
    "cublasGemmEx": [*_PRODUCT, *_MATRIX, *_MATRIX, c_void_p, *_MATRIX, c_int, c_int],
    "cublasGemmStridedBatchedEx": [*_PRODUCT, *_STACK, *_STACK, c_void_p, *_STACK, c_int, c_int, c_int],
}


class Matrix(NamedTuple):
    """Row-major and contiguous; `stacked` of them lie end to end."""

    pointer: int
    dtype: DType
    rows: int
    columns: int
    stacked: int = 1


def workspace_bytes(card: Card) -> int:
    """What NVIDIA recommends. With a workspace of our own, the choice of algorithm repeats from run to run."""
    return (32 if card.arch >= 90 else 4) * 2**20


class Cublas:
    def __init__(self, stream: int, workspace: int, nbytes: int) -> None:
        self._library = ctypes.CDLL(libraries.cublas_path())
        for name, types in _SIGNATURES.items():
            getattr(self._library, name).argtypes = types
        self._library.cublasGetStatusString.restype = c_char_p
        self._handle = c_void_p()
        self._call("cublasCreate_v2", byref(self._handle))
        # At exit the context may be gone before the handle is, and takes the handle with it.
        weakref.finalize(self, self._library.cublasDestroy_v2, self._handle).atexit = False
        self._call("cublasSetStream_v2", self._handle, stream)
        self._call("cublasSetWorkspace_v2", self._handle, workspace, nbytes)  # setting the stream drops it
        self._call("cublasSetMathMode", self._handle, _NO_REDUCED_PRECISION_REDUCTION)

    @property
    def version(self) -> int:
        version = c_int()
        self._call("cublasGetVersion_v2", self._handle, byref(version))
        return version.value

    def gemm(
        self, a: Matrix, b: Matrix, out: Matrix, transpose_a: bool, transpose_b: bool, add: bool
    ) -> None:
        """cuBLAS is column-major, so it reads each matrix as its transpose and is asked for `out.T = b.T @ a.T`."""
        if (side := max(a.rows, a.columns, b.rows, b.columns, out.stacked)) > _LONGEST_SIDE:
            raise DeviceError(f"cuBLAS cannot multiply a matrix with a side of {side:,}")
        scalar, compute = _COMPUTE_TYPES.get(a.dtype, _COMPUTE_32F)
        self._call(
            "cublasGemmEx" if out.stacked == 1 else "cublasGemmStridedBatchedEx",
            self._handle,
            *(transpose_b, transpose_a),
            *(out.columns, out.rows, a.rows if transpose_a else a.columns),
            byref(scalar(1)),
            *_operand(b),
            *_operand(a),
            byref(scalar(add)),
            *_operand(out),
            *([] if out.stacked == 1 else [out.stacked]),
            compute,
            _DEFAULT_ALGORITHM,
        )

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._library, name)(*arguments):
            error = OutOfMemoryError if status == _ALLOC_FAILED else DeviceError
            raise error(f"{name} failed: {self._library.cublasGetStatusString(status).decode()}")


def _operand(matrix: Matrix) -> tuple[int, ...]:
    operand = matrix.pointer, _DATA_TYPES[matrix.dtype], matrix.columns
    return operand if matrix.stacked == 1 else (*operand, matrix.rows * matrix.columns)
