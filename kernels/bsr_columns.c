// ust-dist emit --target c --format 'bsr(3,3)' --columns 4
// format:    bsr(3,3) = (i, j) -> (i // 3: dense, j // 3: compressed, i % 3: dense, j % 3: dense)
// operation: Y = alpha * A X + beta * Y, in float64
// schedule:  tasks-columns4

typedef unsigned char boolean;
typedef int int32;
typedef long long int64;
typedef unsigned char uint8;
#ifndef VECTOR_BYTES
#if defined __AVX512F__
#define VECTOR_BYTES 64
#elif defined __AVX__
#define VECTOR_BYTES 32
#else
#define VECTOR_BYTES 16
#endif
#endif
enum { double_x4_lanes = (32 < VECTOR_BYTES ? 32 : VECTOR_BYTES) / 8 };
typedef double double_x4 __attribute__((vector_size(double_x4_lanes * 8), aligned(8)));
static inline double_x4 double_x4_unless_nan(double_x4 a, double_x4 then, double_x4 otherwise) {
    const __typeof__(a == a) ordered = a == a;
    return (double_x4)((ordered & (__typeof__(ordered))then) | (~ordered & (__typeof__(ordered))otherwise));
}

static __attribute__((noinline)) void product_work(
    int64 rows,
    int64 cols,
    int64 columns,
    int64 tasks,
    int64 first_column,
    int64 last_column,
    double beta,
    double alpha,
    const int32* __restrict__ crd1,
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
        double watch[4];
        #pragma GCC unroll 32
        for (int64 n = 0; n < 4; n += double_x4_lanes) {
            *(double_x4*)&watch[n] = 0.0 - (double_x4){0};
        }
        for (int64 p0 = task_start[task]; p0 < task_stop[task]; ++p0) {
            for (int64 column = first_column; column < last_column; column += 4) {
                double acc[12];
                #pragma GCC unroll 32
                for (int64 n = 0; n < 12; n += double_x4_lanes) {
                    *(double_x4*)&acc[n] = 0.0 - (double_x4){0};
                }
                const int64 end1 = (int64)pos1[p0 + 1];
                for (int64 p1 = (int64)pos1[p0]; p1 < end1; ++p1) {
                    const int64 col_block = (int64)crd1[p1];
                    #pragma GCC unroll 16
                    for (int64 row_within = 0; row_within < 3; ++row_within) {
                        const int64 p2 = p1 * 3 + row_within;
                        #pragma GCC unroll 16
                        for (int64 col_within = 0; col_within < 3; ++col_within) {
                            const int64 p3 = p2 * 3 + col_within;
                            const int64 from = (col_block * 3 + col_within) * columns;
                            const double value = values[p3];
                            #pragma GCC unroll 32
                            for (int64 k = 0; k < 4; k += double_x4_lanes) {
                                *(double_x4*)&acc[row_within * 4 + k] += value * *(const double_x4*)&x[from + (column + k)];
                            }
                        }
                    }
                }
                #pragma GCC unroll 16
                for (int64 first = 0; first < 12; first += 4) {
                    #pragma GCC unroll 32
                    for (int64 n = 0; n < 4; n += double_x4_lanes) {
                        *(double_x4*)&watch[n] += *(const double_x4*)&acc[first + n];
                    }
                }
                if (beta == 0.0) {
                    #pragma GCC unroll 16
                    for (int64 within = 0; within < 3; ++within) {
                        const int64 to = (p0 * 3 + within) * columns;
                        #pragma GCC unroll 32
                        for (int64 k = 0; k < 4; k += double_x4_lanes) {
                            *(double_x4*)&y[to + column + k] = alpha * *(const double_x4*)&acc[within * 4 + k];
                        }
                    }
                } else {
                    #pragma GCC unroll 16
                    for (int64 within = 0; within < 3; ++within) {
                        const int64 to = (p0 * 3 + within) * columns;
                        #pragma GCC unroll 32
                        for (int64 k = 0; k < 4; k += double_x4_lanes) {
                            *(double_x4*)&y[to + column + k] = double_x4_unless_nan(*(const double_x4*)&acc[within * 4 + k], alpha * *(const double_x4*)&acc[within * 4 + k] + beta * *(const double_x4*)&y[to + column + k], *(const double_x4*)&y[to + column + k]);
                        }
                    }
                }
            }
        }
        const double total = watch[0] + watch[1] + watch[2] + watch[3];
        const boolean seen = total != total;
        if (seen) {
            nonfinite[task] = 1;
        }
    }
}

static __attribute__((noinline)) void mend_work(
    int64 rows,
    int64 cols,
    int64 columns,
    int64 tasks,
    int64 first_column,
    int64 last_column,
    double beta,
    double alpha,
    const int32* __restrict__ crd1,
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
                for (int64 column = first_column; column < last_column; column += 4) {
                    double acc[12];
                    for (int64 n = 0; n < 12; ++n) {
                        acc[n] = 0.0;
                    }
                    double acc_2[12];
                    for (int64 n = 0; n < 12; ++n) {
                        acc_2[n] = 0.0;
                    }
                    const int64 end1 = (int64)pos1[p0 + 1];
                    for (int64 p1 = (int64)pos1[p0]; p1 < end1; ++p1) {
                        const int64 col_block = (int64)crd1[p1];
                        for (int64 row_within = 0; row_within < 3; ++row_within) {
                            const int64 p2 = p1 * 3 + row_within;
                            for (int64 col_within = 0; col_within < 3; ++col_within) {
                                const int64 p3 = p2 * 3 + col_within;
                                const int64 from = (col_block * 3 + col_within) * columns;
                                const double value = values[p3];
                                for (int64 k = 0; k < 4; ++k) {
                                    const int64 own = row_within * 4 + k;
                                    acc[own] += value * x[from + (column + k)];
                                    if (present[p3 / 8] & 128 >> p3 % 8) {
                                        acc_2[own] += value * x[from + (column + k)];
                                    }
                                }
                            }
                        }
                    }
                    if (beta == 0.0) {
                        for (int64 within = 0; within < 3; ++within) {
                            for (int64 k = 0; k < 4; ++k) {
                                if (acc[within * 4 + k] != acc[within * 4 + k]) {
                                    const int64 to = (p0 * 3 + within) * columns;
                                    y[to + column + k] = alpha * acc_2[within * 4 + k];
                                }
                            }
                        }
                    } else {
                        for (int64 within = 0; within < 3; ++within) {
                            for (int64 k = 0; k < 4; ++k) {
                                if (acc[within * 4 + k] != acc[within * 4 + k]) {
                                    const int64 to = (p0 * 3 + within) * columns;
                                    y[to + column + k] = alpha * acc_2[within * 4 + k] + beta * y[to + column + k];
                                }
                            }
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
    int64 columns;
    int64 tasks;
    int64 first_column;
    int64 last_column;
    double beta;
    double alpha;
    const int32* crd1;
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
            product_work(a->rows, a->cols, a->columns, a->tasks, a->first_column, a->last_column, a->beta, a->alpha, a->crd1, a->pos1, a->present, a->values, a->x, a->y, a->task_start, a->task_stop, a->nonfinite);
            mend_work(a->rows, a->cols, a->columns, a->tasks, a->first_column, a->last_column, a->beta, a->alpha, a->crd1, a->pos1, a->present, a->values, a->x, a->y, a->task_start, a->task_stop, a->nonfinite);
        }
    } else {
        product_work(a->rows, a->cols, a->columns, a->tasks, a->first_column, a->last_column, a->beta, a->alpha, a->crd1, a->pos1, a->present, a->values, a->x, a->y, a->task_start, a->task_stop, a->nonfinite);
        mend_work(a->rows, a->cols, a->columns, a->tasks, a->first_column, a->last_column, a->beta, a->alpha, a->crd1, a->pos1, a->present, a->values, a->x, a->y, a->task_start, a->task_stop, a->nonfinite);
    }
}
