"""Functions over a record of plain arrays, which run compiled or, without Numba, as they stand.

A record is a C struct. Compiled code sees its arrays as bare pointers, so a `Vector` has no
length and no slices, and nothing is allocated. That is what keeps compiling short.
"""

import ctypes
from collections.abc import Callable, Generator
from typing import Annotated, Any, ClassVar, TypeVar
from weakref import WeakMethod

from psfit.kernels.arrays import Floats, Indices

F = TypeVar("F", bound=Callable[..., Any])
N = TypeVar("N", int, float)

#: Contiguous arrays. A matrix takes ``[row]`` and ``[row, column]``.
Vector = Annotated[Floats, "vector"]
Integers = Annotated[Indices, "integers"]
Matrix = Annotated[Floats, "matrix"]

#: Every function that is `compiled`, and whether it is `vectorised`.
COMPILED: dict[Callable[..., Any], bool] = {}
SIGNATURE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)
_ADDRESS_OF, _FIRST_BYTE = ctypes.addressof, ctypes.c_char.from_buffer


def compiled(function: F) -> F:
    """Let compiled code call this function. Its annotations are its signature."""
    COMPILED[function] = False
    return function


def vectorised(function: F) -> F:
    """`compiled`, for a function whose loops are worth the compiler's time."""
    COMPILED[function] = True
    return function


class CallbackError(Exception):
    """A `Callback` has failed, and has kept its error."""


class Record:
    """A subclass lists its fields as annotations. They start at zero."""

    #: Each field's annotation and its first 8-byte word. Matrices and pointers take two.
    layout: ClassVar[dict[str, tuple[Any, int]]]
    _size: ClassVar[int]
    address: int
    _words: Any
    _floats: Any

    def __init_subclass__(cls) -> None:
        cls.layout, cls._size = {}, 0
        for name, kind in cls.__annotations__.items():
            cls.layout[name] = kind, cls._size
            if kind is int or kind is float:
                setattr(cls, name, _scalar(kind, cls._size))
            cls._size += 2 if kind is Matrix or kind is Pointer else 1

    def __init__(self, **fields: Any) -> None:
        memory = bytearray(8 * self._size)
        view = memoryview(memory)
        self.address = _ADDRESS_OF(_FIRST_BYTE(memory))
        self._words = view.cast("q")
        self._floats = view.cast("d")
        self.set(**fields)

    def set(self, **fields: Any) -> None:
        """Assign fields. Arrays, pointers and records can be assigned in no other way."""
        words, layout, own = self._words, self.layout, self.__dict__
        for name, value in fields.items():
            kind, word = layout[name]
            if kind is Vector or kind is Integers:
                own[name], words[word] = value, _data(value)
            elif kind is int:
                words[word] = value
            elif kind is float:
                self._floats[word] = value
            else:
                own[name] = value
                if kind is Pointer:
                    words[word], words[word + 1] = value.address, value.argument
                elif isinstance(value, Record):
                    words[word] = value.address
                else:
                    words[word], words[word + 1] = _data(value), value.shape[1]


def _data(array: Any) -> int:
    """The address of a contiguous array. NumPy's own way to it is four times slower."""
    try:
        return _ADDRESS_OF(_FIRST_BYTE(array))
    except (TypeError, ValueError):  # it is read-only or empty
        assert array.flags.c_contiguous
        return array.ctypes.data


def _scalar(kind: type, word: int) -> property:
    def get(record: Record) -> Any:
        return record._words[word] if kind is int else record._floats[word]

    def put(record: Record, value: Any) -> None:
        (record._words if kind is int else record._floats)[word] = kind(value)

    return property(get, put)


class Pointer:
    """A C function ``int64 f(int64 argument)`` with its argument. It returns 0 on success."""

    def __init__(self, address: int, argument: int) -> None:
        self.address, self.argument = address, argument

    def __call__(self) -> int:
        return SIGNATURE(self.address)(self.argument)


class Callback(Pointer):
    """A pointer to a Python method. An exception cannot cross C, so it is kept in `errors`."""

    def __init__(self, method: Callable[[], None], errors: list[BaseException]) -> None:
        # The method's object holds the record that holds this, and X should not wait for the GC.
        self._calls = _calls(WeakMethod(method), errors)
        next(self._calls)
        self._function = SIGNATURE(self._calls.send)
        super().__init__(ctypes.c_int64.from_buffer(self._function).value, 0)

    def __call__(self) -> int:
        return self._calls.send(0)


def _calls(method: Any, errors: list[BaseException]) -> Generator[int, int, None]:
    """A generator resumes inside its `try`. A function would meet a pending Ctrl-C before it."""
    failed = 0
    while True:
        try:
            while True:
                yield failed
                method()()
                failed = 0
        except GeneratorExit:
            return
        except BaseException as error:
            errors.append(error)
            failed = 1


def call(pointer: Pointer) -> int:
    """Call a pointer from compiled code."""
    return pointer()


def tail(vector: Floats, start: int) -> Floats:
    """``vector[start:]``."""
    return vector[start:]


def flat(matrix: Floats) -> Floats:
    """A matrix's rows end to end."""
    return matrix.reshape(-1)


def larger(one: N, other: N) -> N:
    """`max` as one instruction, which Numba's own is not. If either is NaN, it gives `other`."""
    return one if one > other else other


def smaller(one: N, other: N) -> N:
    """`min`, like `larger`."""
    return one if one < other else other


def running_max(top: float, value: float) -> float:
    """`larger` in a form that vectorises over a loop. Neither may be NaN."""
    return larger(top, value)
