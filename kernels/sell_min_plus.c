// ust-dist emit --target c --format 'sell(8)' --semiring min_plus
// format:    sell(8) = (i, j) -> (i // 8: dense, #: slot, i % 8: dense, j: singleton)
// operation: y = A x over min_plus, folded into y unless beta is 0, in float64
// schedule:  tasks

typedef int int32;
typedef long long int64;
typedef unsigned char uint8;
typedef unsigned long long uint64;
static inline double double_minimum(double a, double b) { return a < b || a != a ? a : b; }
static inline double double_from_bits(uint64 a) { union { double value; uint64 bits; } u; u.bits = a; return u.value; }
#ifndef VECTOR_BYTES
#if defined __AVX512F__
#define VECTOR_BYTES 64
#elif defined __AVX__
#define VECTOR_BYTES 32
#else
#define VECTOR_BYTES 16
#endif
#endif
enum { double_x8_lanes = (64 < VECTOR_BYTES ? 64 : VECTOR_BYTES) / 8 };
typedef double double_x8 __attribute__((vector_size(double_x8_lanes * 8), aligned(8)));

static __attribute__((noinline)) void product_work(
    int64 rows,
    int64 cols,
    int64 tasks,
    double beta,
    const int32* __restrict__ crd3,
    const int32* __restrict__ pos1,
    const uint8* __restrict__ present,
    const double* __restrict__ values,
    const double* __restrict__ x,
    double* __restrict__ y,
    const int64* __restrict__ task_start,
    const int64* __restrict__ task_stop
) {
    #pragma omp for schedule(static) nowait
    for (int64 task = 0; task < tasks; ++task) {
        for (int64 p0 = task_start[task]; p0 < task_stop[task]; ++p0) {
            double acc[8];
            #pragma GCC unroll 32
            for (int64 n = 0; n < 8; n += double_x8_lanes) {
                *(double_x8*)&acc[n] = double_from_bits(0x7ff0000000000000U) /* inf */ - (double_x8){0};
            }
            const int64 end1 = (int64)pos1[p0 + 1];
            for (int64 p1 = (int64)pos1[p0]; p1 < end1; ++p1) {
                #pragma omp simd
                for (int64 row_within = 0; row_within < 8; ++row_within) {
                    const int64 p2 = p1 * 8 + row_within;
                    const int64 col = (int64)crd3[p2];
                    if (present[p2 / 8] & 128 >> p2 % 8) {
                        const double value = values[p2];
                        const double term = value + x[col];
                        acc[row_within] = double_minimum(acc[row_within], term);
                    }
                }
            }
            if (beta == 0.0) {
                #pragma GCC unroll 32
                for (int64 within = 0; within < 8; within += double_x8_lanes) {
                    const int64 to = p0 * 8 + within;
                    *(double_x8*)&y[to] = *(const double_x8*)&acc[within];
                }
            } else {
                #pragma omp simd
                for (int64 within = 0; within < 8; ++within) {
                    const int64 to = p0 * 8 + within;
                    y[to] = double_minimum(y[to], acc[within]);
                }
            }
        }
    }
}

struct arguments {
    int64 threads;
    int64 rows;
    int64 cols;
    int64 tasks;
    double beta;
    const int32* crd3;
    const int32* pos1;
    const uint8* present;
    const double* values;
    const double* x;
    double* y;
    const int64* task_start;
    const int64* task_stop;
};

void product(const struct arguments* a) {
    if (a->threads > 1) {
        #pragma omp parallel num_threads(a->threads)
        product_work(a->rows, a->cols, a->tasks, a->beta, a->crd3, a->pos1, a->present, a->values, a->x, a->y, a->task_start, a->task_stop);
    } else {
        product_work(a->rows, a->cols, a->tasks, a->beta, a->crd3, a->pos1, a->present, a->values, a->x, a->y, a->task_start, a->task_stop);
    }
}
