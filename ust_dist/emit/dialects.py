"""How C with OpenMP, CUDA and HIP spell the few things in which they differ."""

from dataclasses import dataclass, field, replace

SMALL_BLOCK = 256
"""A CUDA block of so many threads can be launched however many registers they take."""


@dataclass(frozen=True)
class Dialect:
    """The spellings of one language in which kernels are printed: C with OpenMP, CUDA or HIP."""

    name: str
    gpu: bool
    function: str
    """Opens a helper function."""
    kernel: str
    parallel: str
    """The pragma before a parallel loop."""
    lanes: str
    unroll_fully: str
    unroll: str
    maths: str
    claim_fault: str
    """True for the first thread that reports a fault."""
    small_kernel: str = ""
    """Takes the place of `kernel` for a block of at most SMALL_BLOCK threads."""
    complex_alignment: str = ""
    streamed_load: str = "{element}"
    prefetch: str = ""
    shuffle: str = ""
    headers: tuple[str, ...] = ()
    helpers: dict[str, str] = field(default_factory=dict, compare=False)
    """Definitions, printed when a kernel uses their name."""


C = Dialect(
    name="c",
    gpu=False,
    function="static inline",
    # Kept out of the parallel region's outlined function, where the compiler would forget `restrict`.
    kernel="static __attribute__((noinline)) void {name}_work",
    parallel="#pragma omp for {}",
    lanes="#pragma omp simd",
    unroll_fully="#pragma GCC unroll 16",
    unroll="#pragma GCC unroll {count}",
    maths="__builtin_{}",
    claim_fault="__sync_bool_compare_and_swap(fault, 0, number)",
    prefetch="__builtin_prefetch((const char*){buffer} + ({index}) * sizeof *{buffer});",
    helpers={
        "lowest_bit": "static inline int64 lowest_bit(uint64 word) { return __builtin_ctzll(word); }",
        "finish_streaming": "static inline void finish_streaming(void) {\n"
        "#ifdef __AVX__\n"
        "    __builtin_ia32_sfence();\n"
        "#endif\n"
        "}",
        "thread_number": "#ifdef _OPENMP\n"
        "int omp_get_thread_num(void);\n"
        "#define thread_number() omp_get_thread_num()\n"
        "#else\n"
        "#define thread_number() 0\n"
        "#endif",
    },
)

_IS_LAST_BLOCK = """\
// True in the last block to come here, which then sees all that the other blocks have written.
static __device__ inline bool is_last_block(int* blocks_ended) {
    __shared__ bool is_last;
    __syncthreads();
    if (threadIdx.x == 0) {
        __threadfence();
        is_last = atomicAdd(blocks_ended, 1) == (int)gridDim.x - 1;
        if (is_last) atomicExch(blocks_ended, 0);
        __threadfence();
    }
    __syncthreads();
    return is_last;
}"""

CUDA = Dialect(
    name="cuda",
    gpu=True,
    function="static __device__ inline",
    # Given only a bound on the threads, NVIDIA's assembler spills registers to make room for more blocks.
    kernel='extern "C" __global__ void __launch_bounds__({block}, 1) {name}',
    small_kernel='extern "C" __global__ void {name}',
    parallel="",
    lanes="#pragma unroll",
    unroll_fully="#pragma unroll",
    unroll="#pragma unroll {count}",
    maths="{}",
    claim_fault="atomicCAS((uint64*)fault, 0ULL, (uint64)number) == 0",
    complex_alignment="alignas({size}) ",
    streamed_load="__ldcs(&{element})",
    shuffle="__shfl_down_sync(group_mask({width}), {value}, {distance}, {width})",
    helpers={
        "group_mask": "static __device__ inline unsigned group_mask(int width) {\n"
        "    return (0xffffffffu >> (32 - width)) << (threadIdx.x % 32 / width * width);\n"
        "}",
        "is_last_block": _IS_LAST_BLOCK,
    },
)

HIP = replace(
    CUDA,
    name="hip",
    kernel='extern "C" __global__ void __launch_bounds__({block}) {name}',
    small_kernel="",
    streamed_load="__builtin_nontemporal_load(&{element})",
    shuffle="__shfl_down({value}, {distance}, {width})",
    headers=("#include <hip/hip_runtime.h>",),
    helpers={
        f"{kind}_matrix_core": f"static __device__ inline void {kind}_matrix_core({kind}* acc, {kind} a, {kind} b) {{\n"
        f"    typedef {kind} four __attribute__((vector_size({bits // 2})));\n"
        "    const four old = {acc[0], acc[1], acc[2], acc[3]};\n"
        f"    const four sum = __builtin_amdgcn_mfma_f{bits}_16x16x4f{bits}(a, b, old, 0, 0, 0);\n"
        "    for (int n = 0; n < 4; ++n) acc[n] = sum[n];\n"
        "}"
        for kind, bits in (("float", 32), ("double", 64))
    }
    | {"is_last_block": _IS_LAST_BLOCK},
)

DIALECTS = {dialect.name: dialect for dialect in (C, CUDA, HIP)}
