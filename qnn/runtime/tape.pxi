# Sizes that remember how they were computed, so that a plan made for one shape serves others.
#
# Planning is ordinary Python on Size objects. Their arithmetic is written on a tape, and so is the
# outcome of every branch that one decides: a guard. Replaying the tape for other arrays gives what
# planning would have computed for them, provided that all guards hold.

from libc.math cimport floor

cdef enum:
    CONSTANT, KIND, SHAPE, STRIDE, ITEM, LENGTH, CALL, GUARD
    SUBTRACT, DIVIDE, FLOOR_DIVIDE, LESS, LESS_OR_EQUAL
    ADD, MULTIPLY, LEAST, MOST, EQUAL, UNEQUAL  # these commute

# Doubles hold every size exactly, and a product beyond the limits cannot wrap into them.
cdef struct Entry:
    int formula, a, b
    double value  # while planning

NUMBERS = (int, float, np.integer, np.floating, np.bool_)


cdef inline double calculate(int formula, double a, double b) noexcept:
    if formula == ADD:
        return a + b
    elif formula == SUBTRACT:
        return a - b
    elif formula == MULTIPLY:
        return a * b
    elif formula == DIVIDE:
        return a / b
    elif formula == FLOOR_DIVIDE:
        return floor(a / b)
    elif formula == LEAST:
        return min(a, b)
    elif formula == MOST:
        return max(a, b)
    elif formula == LESS:
        return a < b
    elif formula == LESS_OR_EQUAL:
        return a <= b
    return (a == b) == (formula == EQUAL)


cdef double read_layout(int formula, cnp.ndarray array, int axis) noexcept:
    if formula == KIND:
        return ((cnp.PyArray_TYPE(array) * 2 + cnp.PyArray_ISNOTSWAPPED(array)) * 1024.0
                + cnp.PyArray_ITEMSIZE(array)) * 128 + cnp.PyArray_NDIM(array)
    return array.shape[axis] if formula == SHAPE else array.strides[axis]


cdef class Tape:
    """`objects` are the arrays that the tape reads, and then the results of its calls."""

    cdef Entry* entries
    cdef readonly int count
    cdef dict written, constants
    cdef list calls
    cdef object objects

    def __init__(self, arrays):
        self.written, self.constants, self.calls = {}, {}, []
        self.objects = list(arrays)

    def __dealloc__(self):
        PyMem_Free(self.entries)

    cdef int append(self, int formula, int a, int b, double value) except -1:
        cdef void* larger
        if self.count & (self.count - 1) == 0:
            larger = PyMem_Realloc(self.entries, max(2 * self.count, 1) * sizeof(Entry))
            if not larger:
                raise MemoryError
            self.entries = <Entry*>larger
        self.entries[self.count] = Entry(formula, a, b, value)
        self.count += 1
        return self.count - 1

    cdef int write(self, int formula, int a, int b, double value) except -1:
        key = (<int64_t>a << 34) + (<int64_t>b << 5) + formula
        if key not in self.written:
            self.written[key] = self.append(formula, a, b, value)
        return self.written[key]

    cpdef int entry(self, number) except -1:
        """Return where a replay leaves the value of a number or a Size."""
        if self.objects is None:
            raise RuntimeError("a size was used after the end of the planning that made it")
        if isinstance(number, Size):
            if (<Size>number).tape is not self:
                raise RuntimeError("a size was used outside the planning that made it")
            return (<Size>number).index
        if number not in self.constants:
            self.constants[number] = self.append(CONSTANT, 0, 0, number)
        return self.constants[number]

    cdef Size size(self, int formula, int a, int b, double value, bint whole):
        cdef Size size = Size.__new__(Size)
        size.tape, size.value, size.whole = self, value, whole
        size.index = self.write(formula, a, b, value)
        return size

    cdef Size read(self, int formula, int index, int axis):
        return self.size(
            formula, index, axis, read_layout(formula, self.objects[index], axis), True)

    def layout(self, int index, free):
        """Return an array's shape and strides, with Sizes for what may change along `free` axes.

        Sizes of 0 and 1 lead planning down paths of their own, so they are never free.
        """
        int(self.read(KIND, index, 0))
        shape, strides = [], []
        for axis, length in enumerate(self.objects[index].shape):
            size = self.read(SHAPE, index, axis)
            shape.append(size if length > 1 and axis in free else int(size))
            strides.append(self.read(STRIDE, index, axis))
        return tuple(shape), tuple(strides if tape_of(shape) else map(int, strides))

    def contents(self, int index):
        return Derived(self, index)

    cdef Derived call(self, function, tuple arguments):
        result = function(*resolved(arguments, NULL, self.objects))
        self.append(CALL, len(self.calls), 0, 0)
        self.calls.append((function, arguments))
        self.objects.append(result)
        return Derived(self, len(self.objects) - 1)

    cdef void close(self) except *:
        self.objects = self.written = self.constants = None

    cdef bint replay(self, double* values, list objects) except -1:
        """Fill `values`, and append to `objects`. Return whether the guards hold."""
        cdef Entry entry
        cdef int index
        for index in range(self.count):
            entry = self.entries[index]
            if entry.formula > GUARD:
                values[index] = calculate(entry.formula, values[entry.a], values[entry.b])
            elif entry.formula == GUARD:
                if (values[entry.a] != 0) != entry.b:
                    return False
            elif entry.formula == CONSTANT:
                values[index] = entry.value
            elif entry.formula == ITEM:
                values[index] = objects[entry.a][entry.b]
            elif entry.formula == LENGTH:
                values[index] = len(objects[entry.a])
            elif entry.formula == CALL:
                function, arguments = self.calls[entry.a]
                try:
                    objects.append(function(*resolved(arguments, values, objects)))
                except Exception:  # planning meets it again, and knows which node to name
                    return False
            else:
                values[index] = read_layout(entry.formula, objects[entry.a], entry.b)
        return True


cdef class Size:
    """A number that depends on the shapes of the inputs.

    A comparison gives a Size of 0 or 1, and only its use in a branch writes a guard. Turning a
    Size into a plain number guards that it never changes.
    """

    cdef Tape tape
    cdef int index
    cdef double value
    cdef bint whole

    def __add__(self, other):
        return combine(ADD, self, other)

    def __radd__(self, other):
        return combine(ADD, self, other)

    def __mul__(self, other):
        return combine(MULTIPLY, self, other)

    def __rmul__(self, other):
        return combine(MULTIPLY, self, other)

    def __sub__(self, other):
        return combine(SUBTRACT, self, other)

    def __rsub__(self, other):
        return combine(SUBTRACT, other, self)

    def __truediv__(self, other):
        return combine(DIVIDE, self, other)

    def __rtruediv__(self, other):
        return combine(DIVIDE, other, self)

    def __floordiv__(self, other):
        return combine(FLOOR_DIVIDE, self, other)

    def __rfloordiv__(self, other):
        return combine(FLOOR_DIVIDE, other, self)

    def __mod__(self, other):
        return self - self // other * other

    def __rmod__(self, other):
        return other - other // self * self

    def __neg__(self):
        return 0 - self

    def __abs__(self):
        return combine(MOST, self, -self)

    def __richcmp__(self, other, int test):
        if test == Py_GT or test == Py_GE:
            return combine(LESS if test == Py_GT else LESS_OR_EQUAL, other, self)
        if test == Py_LT or test == Py_LE:
            return combine(LESS if test == Py_LT else LESS_OR_EQUAL, self, other)
        return combine(EQUAL if test == Py_EQ else UNEQUAL, self, other)

    def __bool__(self):
        self.tape.write(GUARD, self.index, self.value != 0, 0)
        return self.value != 0

    def __float__(self):
        bool(self == self.value)
        return self.value

    def __int__(self):
        return int(self.__float__())

    def __index__(self):
        return int(self.__float__())

    def __hash__(self):
        return hash(self.__float__())

    def __repr__(self):
        return repr(resolved(self, NULL, None))


cdef object combine(int formula, a, b):
    cdef Size size = a if isinstance(a, Size) else b
    other = b if size is a else a
    cdef bint plain = not isinstance(other, Size)
    if plain and not isinstance(other, NUMBERS):
        return NotImplemented
    cdef bint whole = not isinstance(other, (float, np.floating)) if plain else (<Size>other).whole
    if (formula == DIVIDE or formula == FLOOR_DIVIDE) and not b:
        raise ZeroDivisionError("division by zero")
    if plain and whole:
        if formula == MULTIPLY and other == 0:
            return 0
        if other == 0 and (formula == ADD or formula == SUBTRACT and size is a):
            return size
        if other == 1 and (formula == MULTIPLY or formula == FLOOR_DIVIDE and size is a
                           and size.whole):
            return size
    cdef Tape tape = size.tape
    cdef int first = tape.entry(a), second = tape.entry(b)
    cdef double value = calculate(formula, tape.entries[first].value, tape.entries[second].value)
    cdef bint compares = formula in (LESS, LESS_OR_EQUAL, EQUAL, UNEQUAL)
    if compares and first == second:
        return value != 0
    if formula >= ADD and first > second:
        first, second = second, first
    whole = compares or formula == FLOOR_DIVIDE or whole and size.whole and formula != DIVIDE
    return tape.size(formula, first, second, value, whole)


def least(a, b):
    """Return the smaller of two numbers or Sizes, without a guard."""
    return combine(LEAST, a, b) if isinstance(a, Size) or isinstance(b, Size) else min(a, b)


def most(a, b):
    return combine(MOST, a, b) if isinstance(a, Size) or isinstance(b, Size) else max(a, b)


cdef class Derived:
    """A value that each replay computes anew. `example` is what it was while planning."""

    cdef Tape tape
    cdef int index

    def __init__(self, Tape tape, int index):
        self.tape, self.index = tape, index

    @property
    def example(self):
        return self.tape.objects[self.index]

    def sizes(self):
        """Return the items of a sequence of integers."""
        int(self.tape.size(LENGTH, self.index, 0, len(self.example), True))
        return tuple([self.tape.size(ITEM, self.index, place, item, True)
                      for place, item in enumerate(self.example)])


cpdef Tape tape_of(value):
    """Return the tape of the Sizes and derived values in nested sequences, or None."""
    if isinstance(value, Size):
        return (<Size>value).tape
    if isinstance(value, Derived):
        return (<Derived>value).tape
    if cnp.PyArray_Check(value) and cnp.PyArray_TYPE(value) == cnp.NPY_OBJECT:
        value = value.ravel().tolist()
    if isinstance(value, (tuple, list)):
        for item in value:
            tape = tape_of(item)
            if tape is not None:
                return tape
    return None


cdef object resolved(value, const double* values, list objects):
    """Replace Sizes and derived values by those of a replay, or without `values` of planning."""
    cdef double number
    if isinstance(value, Size):
        number = values[(<Size>value).index] if values else (<Size>value).value
        return int(number) if (<Size>value).whole else number
    if isinstance(value, Derived):
        return objects[(<Derived>value).index]
    if isinstance(value, (tuple, list)):
        items = [resolved(item, values, objects) for item in value]
        return items if isinstance(value, list) else tuple.__new__(type(value), items)
    if cnp.PyArray_Check(value) and cnp.PyArray_TYPE(value) == cnp.NPY_OBJECT:
        return np.array(resolved(value.tolist(), values, objects), np.int64)
    return value


def derive(function, *arguments):
    """Call a function on plain values: now, and again for each shape if an argument may change."""
    cdef Tape tape = tape_of(arguments)
    return function(*arguments) if tape is None else tape.call(function, arguments)
