// ust-dist emit --target c --format csf --rank 3 --columns 4 --batched
// format:    csf = (i, j, k) -> (i: compressed, j: compressed, k: compressed)
// operation: Y = alpha * A X + beta * Y, in float64
// schedule:  tasks-columns4

typedef int int32;
typedef long long int64;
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

static __attribute__((noinline)) void product_work(
    int64 batch0_count,
    int64 rows,
    int64 cols,
    int64 columns,
    int64 tasks,
    int64 first_column,
    int64 last_column,
    double beta,
    double alpha,
    const int32* __restrict__ crd0,
    const int32* __restrict__ crd1,
    const int32* __restrict__ crd2,
    const int32* __restrict__ pos0,
    const int32* __restrict__ pos1,
    const int32* __restrict__ pos2,
    const double* __restrict__ values,
    const double* __restrict__ x,
    double* __restrict__ y,
    const int64* __restrict__ task_start,
    const int64* __restrict__ task_stop
) {
    #pragma omp for schedule(static) nowait
    for (int64 task = 0; task < tasks; ++task) {
        for (int64 p0 = task_start[task]; p0 < task_stop[task]; ++p0) {
            const int64 batch0 = (int64)crd0[p0];
            for (int64 column = first_column; column < last_column; column += 4) {
                const int64 end1 = (int64)pos1[p0 + 1];
                for (int64 p1 = (int64)pos1[p0]; p1 < end1; ++p1) {
                    const int64 row = (int64)crd1[p1];
                    double acc[4];
                    #pragma GCC unroll 32
                    for (int64 n = 0; n < 4; n += double_x4_lanes) {
                        *(double_x4*)&acc[n] = 0.0 - (double_x4){0};
                    }
                    const int64 end2 = (int64)pos2[p1 + 1];
                    for (int64 p2 = (int64)pos2[p1]; p2 < end2; ++p2) {
                        const int64 col = (int64)crd2[p2];
                        const int64 from = (batch0 * cols + col) * columns;
                        const double value = values[p2];
                        #pragma GCC unroll 32
                        for (int64 k = 0; k < 4; k += double_x4_lanes) {
                            *(double_x4*)&acc[k] += value * *(const double_x4*)&x[from + (column + k)];
                        }
                    }
                    if (beta == 0.0) {
                        const int64 to = (batch0 * rows + row) * columns;
                        #pragma GCC unroll 32
                        for (int64 k = 0; k < 4; k += double_x4_lanes) {
                            *(double_x4*)&y[to + column + k] = alpha * *(const double_x4*)&acc[k];
                        }
                    } else {
                        const int64 to = (batch0 * rows + row) * columns;
                        #pragma GCC unroll 32
                        for (int64 k = 0; k < 4; k += double_x4_lanes) {
                            *(double_x4*)&y[to + column + k] = alpha * *(const double_x4*)&acc[k] + beta * *(const double_x4*)&y[to + column + k];
                        }
                    }
                }
            }
        }
    }
}

struct arguments {
    int64 threads;
    int64 batch0_count;
    int64 rows;
    int64 cols;
    int64 columns;
    int64 tasks;
    int64 first_column;
    int64 last_column;
    double beta;
    double alpha;
    const int32* crd0;
    const int32* crd1;
    const int32* crd2;
    const int32* pos0;
    const int32* pos1;
    const int32* pos2;
    const double* values;
    const double* x;
    double* y;
    const int64* task_start;
    const int64* task_stop;
};

void product(const struct arguments* a) {
    if (a->threads > 1) {
        #pragma omp parallel num_threads(a->threads)
        product_work(a->batch0_count, a->rows, a->cols, a->columns, a->tasks, a->first_column, a->last_column, a->beta, a->alpha, a->crd0, a->crd1, a->crd2, a->pos0, a->pos1, a->pos2, a->values, a->x, a->y, a->task_start, a->task_stop);
    } else {
        product_work(a->batch0_count, a->rows, a->cols, a->columns, a->tasks, a->first_column, a->last_column, a->beta, a->alpha, a->crd0, a->crd1, a->crd2, a->pos0, a->pos1, a->pos2, a->values, a->x, a->y, a->task_start, a->task_stop);
    }
}
