"""The type names and helper functions above a kernel. Each is printed only if the kernel uses it."""

import re
from collections.abc import Iterator
from functools import cache

import ml_dtypes
import numpy as np

from ust_dist.emit.dialects import Dialect
from ust_dist.tensor.types import NARROW_TYPES, DType

# NVRTC has no <stdint.h>, so all dialects define their own names.
_TYPES = {
    "boolean": "unsigned char",
    "int8": "signed char",
    "int16": "short",
    "int32": "int",
    "int64": "long long",
    "uint8": "unsigned char",
    "uint16": "unsigned short",
    "uint32": "unsigned int",
    "uint64": "unsigned long long",
}

# A helper is named T_operation, because C has no overloading. They follow NumPy, in NaN and in division by zero too.
_ORDERED = (
    "$T $T_minimum($T a, $T b) { return a < b || a != a ? a : b; }",
    "$T $T_maximum($T a, $T b) { return a > b || a != a ? a : b; }",
)
_INTEGER = (
    "$T $T_floor_divide($T a, $T b) {\n"
    "    return b == 0 ? 0 : b == -1 ? ($T)(0 - (u$T)a) : a / b - (a % b != 0 && (a < 0) != (b < 0));\n}",
    "$T $T_remainder($T a, $T b) { return b == 0 || b == -1 ? 0 : a - $T_floor_divide(a, b) * b; }",
    "$T $T_power($T a, $T b) {\n"
    "    u$T result = b >= 0 || a == 1 || a == -1, square = a;\n"
    "    for (u$T rest = b; rest; rest >>= 1, square *= square) result *= rest & 1 ? square : 1;\n"
    "    return ($T)result;\n}",
    "$T $T_saturated_sum($T a, $T b) {\n"
    "    const $T most = ($T)(~(u$T)0 >> 1), least = -most - 1;\n"
    "    return b > 0 && a > most - b ? most : b < 0 && a < least - b ? least : a + b;\n}",
    "u$T $T_bits($T a) { return (u$T)a; }",
    "$T $T_from_bits(u$T a) { return ($T)a; }",
)
_FLOAT = (
    "$T $T_remainder($T a, $T b) {\n"
    "    const $T rest = $fmod(a, b);\n"
    "    return rest == 0 ? (b < 0 ? -($T)0 : ($T)0) : (rest < 0) != (b < 0) ? rest + b : rest;\n}",
    "$T $T_floor_divide($T a, $T b) {  // a / b alone may round up to a whole number\n"
    "    const $T rest = $fmod(a, b), whole = (a - rest) / b - (rest != 0 && (rest < 0) != (b < 0));\n"
    "    return b == 0 ? a / b : whole == 0 ? 0 * (a / b) : $floor(whole) + (whole - $floor(whole) > ($T)0.5);\n}",
    "$T $T_unless_nan($T a, $T then, $T otherwise) { return a == a ? then : otherwise; }",
    "$U $T_bits($T a) { union { $T value; $U bits; } u; u.value = a; return u.bits; }",
    "$T $T_from_bits($U a) { union { $T value; $U bits; } u; u.bits = a; return u.value; }",
    "$T $T_corrected($T a, int8 correction) { return $T_from_bits($T_bits(a) + correction); }",
)
# NVRTC has no _Complex, so complex numbers are structs.
_COMPLEX = (
    "$T $T_make($R re, $R im) { $T z = {re, im}; return z; }",
    "$T $T_add($T a, $T b) { return $T_make(a.re + b.re, a.im + b.im); }",
    "$T $T_sub($T a, $T b) { return $T_make(a.re - b.re, a.im - b.im); }",
    "$T $T_mul($T a, $T b) { return $T_make(a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re); }",
    "$T $T_mul_real($T a, $R b) { return $T_make(a.re * b, a.im * b); }",
    "$T $T_div_real($T a, $R b) { return $T_make(a.re / b, a.im / b); }",
    "$T $T_conj($T a) { return $T_make(a.re, -a.im); }",
    "$R $T_abs2($T a) { return a.re * a.re + a.im * a.im; }",
    "$T $T_div($T a, $T b) {  // Smith's method, which divides by the larger part of b\n"
    "    const $R re = b.re < 0 ? -b.re : b.re + 0, im = b.im < 0 ? -b.im : b.im + 0;\n"
    "    if (re == 0 && im == 0) return $T_div_real(a, re);\n"
    "    const $R ratio = re >= im ? b.im / b.re : b.re / b.im;\n"
    "    if (re >= im) return $T_div_real($T_make(a.re + a.im * ratio, a.im - a.re * ratio), b.re + b.im * ratio);\n"
    "    return $T_div_real($T_make(a.re * ratio + a.im, a.im * ratio - a.re), b.im + b.re * ratio);\n}",
    "int $T_equal($T a, $T b) { return a.re == b.re && a.im == b.im; }",
    "$T $T_unless_nan($T a, $T then, $T otherwise) { return $T_equal(a, a) ? then : otherwise; }",
)
_NARROW = (
    "float $T_decode($T a) {\n"
    "    const uint32 size = a & $SIZE_MASK, sign = (uint32)(a >> $SIGN_SHIFT) << 31;\n"
    "    if (size > $LARGEST) return float_from_bits(sign | (size == $INFINITE ? 0x7f800000 : 0x7fc00000));\n"
    "    return float_from_bits(sign | size << (23 - $DIGITS)) * $RESCALE;\n}",
    "$T $T_encode(double a) {  // to nearest, ties to even\n"
    "    const uint64 size = double_bits(a) << 1 >> 1, sign = double_bits(a) >> 63 << $SIGN_SHIFT;\n"
    "    const int cut = 52 - $DIGITS;\n"
    "    if (a != a) return ($T)$SIZE_MASK;\n"
    "    if (double_from_bits(size) < $SMALLEST)\n"
    "        return ($T)(sign | (double_bits(double_from_bits(size) * $STEPS + 4503599627370496.0) & $SIZE_MASK));\n"
    "    const uint64 code = ((size + (1ULL << (cut - 1)) - 1 + (size >> cut & 1)) >> cut) - $REBIAS;\n"
    "    return ($T)(sign | (code > $LARGEST ? $LARGEST + 1 : code));\n}",
)
# T_xN is a vector of N numbers, or of as many as the CPU's registers hold. -DVECTOR_BYTES=16 forces that down.
_VECTOR_BYTES = (
    "#ifndef VECTOR_BYTES\n"
    "#if defined __AVX512F__\n#define VECTOR_BYTES 64\n"
    "#elif defined __AVX__\n#define VECTOR_BYTES 32\n"
    "#else\n#define VECTOR_BYTES 16\n#endif\n#endif"
)
_VECTOR = (
    "enum { $V_lanes = ($BYTES < VECTOR_BYTES ? $BYTES : VECTOR_BYTES) / $SIZE };\n"
    "typedef $T $V __attribute__((vector_size($V_lanes * $SIZE), aligned($SIZE)));"
)
PACKED_INDICES = ("int8", "uint8", "int16", "uint16", "int32")
_OF_LANE = (
    "static inline $T $T_of_lane(const $T* first, int64 lane, int64 lanes) {\n"
    "    const int64 count = lanes < 8 / sizeof *first ? lanes : 8 / sizeof *first;\n"
    "    uint64 word = 0;\n"
    "    __builtin_memcpy(&word, first + lane / count * count, count * sizeof *first);\n"
    "    return __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__ ? word >> lane % count * 8 * sizeof *first : first[lane];\n}"
)
_UNLESS_NAN = (
    "static inline $V $V_unless_nan($V a, $V then, $V otherwise) {\n"
    "    const __typeof__(a == a) ordered = a == a;\n"
    "    return ($V)((ordered & (__typeof__(ordered))then) | (~ordered & (__typeof__(ordered))otherwise));\n}"
)
_STREAM = (
    "static inline void $V_stream($T* to, $V value) {  // stores past the cache, without reading the line first\n"
    "#ifdef __AVX__\n"
    "    if ((uint64)to % sizeof value == 0) {\n"
    '        __asm__("vmovntps %1, %0" : "=m"(*($V*)to) : "v"(value));\n'
    "        return;\n"
    "    }\n"
    "#endif\n"
    "    *($V*)to = value;\n}"
)
_CORRECTED = (
    "static inline $V $V_corrected($V a, const int8* corrections) {\n"
    "    __typeof__(a == a) steps;\n"
    "#if defined __AVX2__ && !defined __clang__ && $WIDENS\n"
    "    typedef char bytes __attribute__((vector_size(16)));\n"
    "    typedef int64 words __attribute__((vector_size(16)));\n"
    "    int64 packed = 0;\n"
    "    __builtin_memcpy(&packed, corrections, $V_lanes);\n"
    "    steps = (__typeof__(steps))__builtin_ia32_pmovsxb$SUFFIX((bytes)(words){packed});\n"
    "#else\n"
    "    for (int l = 0; l < $V_lanes; ++l) steps[l] = corrections[l];\n"
    "#endif\n"
    "    return ($V)((__typeof__(steps))a + steps);\n}"
)
_LOOKUP = (
    "static inline $V $V_lookup(const double* table, int used, const uint8* codes) {\n"
    "#if defined __AVX512F__ && !defined __clang__\n"
    "    if (used <= 2 * $V_lanes) {  // a permutation of two registers\n"
    "        typedef int64 indices __attribute__((vector_size(sizeof($V))));\n"
    "        indices shifts;\n"
    "        int64 packed = 0;\n"
    "        for (int l = 0; l < $V_lanes; ++l) shifts[l] = 8 * l;\n"
    "        __builtin_memcpy(&packed, codes, $V_lanes);\n"
    "        const indices code = ((indices){0} + packed) >> shifts;\n"
    "        const $V low = *(const $V*)table, high = *(const $V*)&table[$V_lanes];\n"
    "        return used <= $V_lanes ? __builtin_shuffle(low, code) : __builtin_shuffle(low, high, code);\n"
    "    }\n"
    "#elif defined __AVX2__ && !defined __clang__ && VECTOR_BYTES == 32 && $BYTES >= 32\n"
    "    if (used <= 8) {  // AVX2 permutes halves of doubles, so it looks up the lower and the upper ones\n"
    "        typedef int halves __attribute__((vector_size(32)));\n"
    "        int packed;\n"
    "        __builtin_memcpy(&packed, codes, 4);\n"
    "        const halves code = ((halves){0} + packed) >> (halves){0, 0, 8, 8, 16, 16, 24, 24};\n"
    "        const halves even = {0, 2, 4, 6, 8, 10, 12, 14}, odd_lanes = {0, 1, 0, 1, 0, 1, 0, 1};\n"
    "        const halves a = (halves)*(const $V*)table, b = (halves)*(const $V*)&table[4];\n"
    "        const halves both = __builtin_shuffle(a, (halves){0, 2, 4, 6, 1, 3, 5, 7});\n"
    "        if (used <= 4) return ($V)__builtin_shuffle(both, code | 4 * odd_lanes);\n"
    "        const halves lower = __builtin_shuffle(__builtin_shuffle(a, b, even), code);\n"
    "        const halves upper = __builtin_shuffle(__builtin_shuffle(a, b, even + 1), code);\n"
    "        return ($V)__builtin_shuffle(lower, upper, (halves){0, 9, 2, 11, 4, 13, 6, 15});\n"
    "    }\n"
    "#endif\n"
    "    $V found;\n"
    "    for (int l = 0; l < $V_lanes; ++l) found[l] = table[codes[l]];\n"
    "    return found;\n}"
)
_CHECKED = (
    "char* checked(const void* array, int64 index, int64 size, int64 length, int64 number, int64* fault) {\n"
    "    if (index >= 0 && index < length) return (char*)array + index * size;\n"
    "    if ($claim) { fault[1] = index; fault[2] = length; }\n"
    "    return (char*)(fault + 4);  // a harmless place\n}",
)


def _narrow_facts(dtype: DType) -> dict[str, object]:
    info = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    bits = 8 * dtype.itemsize
    largest = int(np.array(info.max, dtype).view(f"u{dtype.itemsize}"))
    bias = 1 - info.minexp
    has_infinity = np.isinf(np.array(np.inf).astype(dtype))
    return {
        "SIZE_MASK": hex(2 ** (bits - 1) - 1),
        "SIGN_SHIFT": bits - 1,
        "LARGEST": hex(largest),
        "INFINITE": hex(largest + 1 if has_infinity else 0),
        "DIGITS": info.nmant,
        "RESCALE": f"{2.0 ** (127 - bias)!r}f",
        "SMALLEST": repr(2.0**info.minexp),
        "STEPS": repr(2.0 ** (info.nmant - info.minexp)),
        "REBIAS": (1023 - bias) << info.nmant,
    }


def _fill_template(template: str, **facts: object) -> str:
    return re.sub(r"\$(T|V|R\b|U\b|\w+)", lambda found: str(facts[found[1]]), template)


def _helpers(dialect: Dialect, templates: tuple[str, ...], **facts: object) -> Iterator[tuple[str, str]]:
    for template in templates:
        text = _fill_template(template, **facts)
        yield text.partition("(")[0].split()[-1], f"{dialect.function} {text}"


def _vectors() -> Iterator[tuple[str, str]]:
    yield "VECTOR_BYTES", _VECTOR_BYTES
    yield from ((f"{name}_of_lane", _fill_template(_OF_LANE, T=name)) for name in PACKED_INDICES)
    for part, size in (("float", 4), ("double", 8)):
        for count in (count for count in (2, 4, 8, 16) if count * size <= 64):
            name = f"{part}_x{count}"
            yield name, _fill_template(_VECTOR, T=part, V=name, SIZE=size, BYTES=count * size)
            yield f"{name}_unless_nan", _fill_template(_UNLESS_NAN, V=name)
            yield f"{name}_stream", _fill_template(_STREAM, T=part, V=name)
            # The compiler would widen the bytes one by one. AVX2 has an instruction for vectors of 16 and 32 bytes.
            widens = {8: "0", 16: "1", 32: "VECTOR_BYTES >= 32", 64: "VECTOR_BYTES == 32"}[count * size]
            suffix = ("q" if part == "double" else "d") + ("128" if count * size == 16 else "256")
            yield f"{name}_corrected", _fill_template(_CORRECTED, V=name, WIDENS=widens, SUFFIX=suffix)
            if part == "double":
                yield f"{name}_lookup", _fill_template(_LOOKUP, V=name, BYTES=count * size)


@cache
def _definitions(dialect: Dialect) -> dict[str, str]:
    """Returns the text of each type and helper, by name. Each uses only those before it."""
    found = {name: f"typedef {spelling} {name};" for name, spelling in _TYPES.items()}
    found.update(_helpers(dialect, _ORDERED, T="boolean"))
    for name in ("int32", "int64"):
        found.update(_helpers(dialect, _ORDERED + _INTEGER, T=name))
    for part, bits, suffix in (("float", 32, "f"), ("double", 64, "")):
        maths = {function: dialect.maths.format(function + suffix) for function in ("floor", "fmod")}
        name = f"complex{2 * bits}"
        found.update(_helpers(dialect, _ORDERED + _FLOAT, T=part, U=f"uint{bits}", **maths))
        found[name] = f"typedef struct {dialect.complex_alignment.format(size=bits // 4)}{{ {part} re, im; }} {name};"
        found.update(_helpers(dialect, _COMPLEX, T=name, R=part))
    for dtype in NARROW_TYPES:
        found[dtype.name] = f"typedef uint{8 * dtype.itemsize} {dtype.name};"
        found.update(_helpers(dialect, _NARROW, T=dtype.name, **_narrow_facts(dtype)))
    found.update(_helpers(dialect, _CHECKED, claim=dialect.claim_fault))
    return found | dict(_vectors()) | dialect.helpers


def prelude(dialect: Dialect, kernel: str) -> list[str]:
    words = set(re.findall(r"\w+", kernel))
    used = []
    for name, definition in reversed(_definitions(dialect).items()):
        if name in words:
            used.append(definition)
            words.update(re.findall(r"\w+", definition))
    return [*dialect.headers, *reversed(used)]
