// ust-dist emit --target c --format 'banded_sell(8) {crd: int16}' --schedule tasks-prefetch256
// format:    banded_sell(8) {crd: int16} = (i, j) -> (i // 8: dense, #: slot, i % 8: dense, j - i: singleton) {crd: int16}
// operation: y = alpha * A x + beta * y, in float64
// schedule:  tasks-prefetch256

typedef unsigned char boolean;
typedef short int16;
typedef int int32;
typedef long long int64;
typedef unsigned char uint8;
typedef unsigned long long uint64;
#ifndef VECTOR_BYTES
#if defined __AVX512F__
#define VECTOR_BYTES 64
#elif defined __AVX__
#define VECTOR_BYTES 32
#else
#define VECTOR_BYTES 16
#endif
#endif
static inline int16 int16_of_lane(const int16* first, int64 lane, int64 lanes) {
    const int64 count = lanes < 8 / sizeof *first ? lanes : 8 / sizeof *first;
    uint64 word = 0;
    __builtin_memcpy(&word, first + lane / count * count, count * sizeof *first);
    return __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__ ? word >> lane % count * 8 * sizeof *first : first[lane];
}
enum { double_x8_lanes = (64 < VECTOR_BYTES ? 64 : VECTOR_BYTES) / 8 };
typedef double double_x8 __attribute__((vector_size(double_x8_lanes * 8), aligned(8)));
static inline double_x8 double_x8_unless_nan(double_x8 a, double_x8 then, double_x8 otherwise) {
    const __typeof__(a == a) ordered = a == a;
    return (double_x8)((ordered & (__typeof__(ordered))then) | (~ordered & (__typeof__(ordered))otherwise));
}

static __attribute__((noinline)) void product_work(
    int64 rows,
    int64 cols,
    int64 tasks,
    int64 reach,
    double beta,
    double alpha,
    const int16* __restrict__ crd3,
    const int32* __restrict__ pos1,
    const uint8* __restrict__ present,
    const double* __restrict__ values,
    const double* __restrict__ x,
    double* __restrict__ y,
    const int64* __restrict__ task_start,
    const int64* __restrict__ task_stop,
    int64* __restrict__ nonfinite
) {
    #pragma omp for schedule(static) nowait
    for (int64 task = 0; task < tasks; ++task) {
        double watch[8];
        #pragma GCC unroll 32
        for (int64 n = 0; n < 8; n += double_x8_lanes) {
            *(double_x8*)&watch[n] = 0.0 - (double_x8){0};
        }
        for (int64 p0 = task_start[task]; p0 < task_stop[task]; ++p0) {
            __builtin_prefetch((const char*)x + (p0 * 8 + reach + 256) * sizeof *x);
            __builtin_prefetch((const char*)y + (p0 * 8 + 256) * sizeof *y);
            double acc[8];
            #pragma GCC unroll 32
            for (int64 n = 0; n < 8; n += double_x8_lanes) {
                *(double_x8*)&acc[n] = 0.0 - (double_x8){0};
            }
            const int64 end1 = (int64)pos1[p0 + 1];
            for (int64 p1 = (int64)pos1[p0]; p1 < end1; ++p1) {
                __builtin_prefetch((const char*)values + (p1 * 8 + 256) * sizeof *values);
                __builtin_prefetch((const char*)crd3 + (p1 * 8 + 256) * sizeof *crd3);
                #pragma GCC unroll 32
                for (int64 row_within = 0; row_within < 8; row_within += double_x8_lanes) {
                    const int64 p2 = p1 * 8 + row_within;
                    const double_x8 value = *(const double_x8*)&values[p2];
                    double_x8 gathered;
                    #pragma GCC unroll 16
                    for (int64 l = 0; l < double_x8_lanes; ++l) gathered[l] = x[p0 * 8 + (row_within + l) + (int64)int16_of_lane(&crd3[p2], l, double_x8_lanes)];
                    *(double_x8*)&acc[row_within] += value * gathered;
                }
            }
            #pragma GCC unroll 32
            for (int64 n = 0; n < 8; n += double_x8_lanes) {
                *(double_x8*)&watch[n] += *(const double_x8*)&acc[n];
            }
            if (beta == 0.0) {
                #pragma GCC unroll 32
                for (int64 within = 0; within < 8; within += double_x8_lanes) {
                    const int64 to = p0 * 8 + within;
                    *(double_x8*)&y[to] = alpha * *(const double_x8*)&acc[within];
                }
            } else {
                #pragma GCC unroll 32
                for (int64 within = 0; within < 8; within += double_x8_lanes) {
                    const int64 to = p0 * 8 + within;
                    *(double_x8*)&y[to] = double_x8_unless_nan(*(const double_x8*)&acc[within], alpha * *(const double_x8*)&acc[within] + beta * *(const double_x8*)&y[to], *(const double_x8*)&y[to]);
                }
            }
        }
        const double total = watch[0] + watch[1] + watch[2] + watch[3] + watch[4] + watch[5] + watch[6] + watch[7];
        const boolean seen = total != total;
        if (seen) {
            nonfinite[task] = 1;
        }
    }
}

static __attribute__((noinline)) void mend_work(
    int64 rows,
    int64 cols,
    int64 tasks,
    int64 reach,
    double beta,
    double alpha,
    const int16* __restrict__ crd3,
    const int32* __restrict__ pos1,
    const uint8* __restrict__ present,
    const double* __restrict__ values,
    const double* __restrict__ x,
    double* __restrict__ y,
    const int64* __restrict__ task_start,
    const int64* __restrict__ task_stop,
    int64* __restrict__ nonfinite
) {
    // A NaN may have come from padding, so the rows that have one are summed again without that.
    #pragma omp for schedule(static) nowait
    for (int64 task = 0; task < tasks; ++task) {
        if (nonfinite[task] > 0) {
            nonfinite[task] = 0;
            for (int64 p0 = task_start[task]; p0 < task_stop[task]; ++p0) {
                double acc[8];
                for (int64 n = 0; n < 8; ++n) {
                    acc[n] = 0.0;
                }
                double acc_2[8];
                for (int64 n = 0; n < 8; ++n) {
                    acc_2[n] = 0.0;
                }
                const int64 end1 = (int64)pos1[p0 + 1];
                for (int64 p1 = (int64)pos1[p0]; p1 < end1; ++p1) {
                    for (int64 row_within = 0; row_within < 8; ++row_within) {
                        const int64 p2 = p1 * 8 + row_within;
                        const int64 diagonal = (int64)crd3[p2];
                        const int64 from = p0 * 8 + row_within + diagonal;
                        const double value = values[p2];
                        acc[row_within] += value * x[from];
                        if (present[p2 / 8] & 128 >> p2 % 8) {
                            acc_2[row_within] += value * x[from];
                        }
                    }
                }
                if (beta == 0.0) {
                    for (int64 within = 0; within < 8; ++within) {
                        if (acc[within] != acc[within]) {
                            const int64 to = p0 * 8 + within;
                            y[to] = alpha * acc_2[within];
                        }
                    }
                } else {
                    for (int64 within = 0; within < 8; ++within) {
                        if (acc[within] != acc[within]) {
                            const int64 to = p0 * 8 + within;
                            y[to] = alpha * acc_2[within] + beta * y[to];
                        }
                    }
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
    int64 reach;
    double beta;
    double alpha;
    const int16* crd3;
    const int32* pos1;
    const uint8* present;
    const double* values;
    const double* x;
    double* y;
    const int64* task_start;
    const int64* task_stop;
    int64* nonfinite;
};

void product(const struct arguments* a) {
    if (a->threads > 1) {
        #pragma omp parallel num_threads(a->threads)
        {
            product_work(a->rows, a->cols, a->tasks, a->reach, a->beta, a->alpha, a->crd3, a->pos1, a->present, a->values, a->x, a->y, a->task_start, a->task_stop, a->nonfinite);
            mend_work(a->rows, a->cols, a->tasks, a->reach, a->beta, a->alpha, a->crd3, a->pos1, a->present, a->values, a->x, a->y, a->task_start, a->task_stop, a->nonfinite);
        }
    } else {
        product_work(a->rows, a->cols, a->tasks, a->reach, a->beta, a->alpha, a->crd3, a->pos1, a->present, a->values, a->x, a->y, a->task_start, a->task_stop, a->nonfinite);
        mend_work(a->rows, a->cols, a->tasks, a->reach, a->beta, a->alpha, a->crd3, a->pos1, a->present, a->values, a->x, a->y, a->task_start, a->task_stop, a->nonfinite);
    }
}
