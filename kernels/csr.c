// ust-dist emit --target c --format csr
// format:    csr = (i, j) -> (i: dense, j: compressed)
// operation: y = alpha * A x + beta * y, in float64
// schedule:  tasks

typedef int int32;
typedef long long int64;

static __attribute__((noinline)) void product_work(
    int64 rows,
    int64 cols,
    int64 tasks,
    double beta,
    double alpha,
    const int32* __restrict__ crd1,
    const int32* __restrict__ pos1,
    const double* __restrict__ values,
    const double* __restrict__ x,
    double* __restrict__ y,
    const int64* __restrict__ task_start,
    const int64* __restrict__ task_stop
) {
    #pragma omp for schedule(static) nowait
    for (int64 task = 0; task < tasks; ++task) {
        for (int64 p0 = task_start[task]; p0 < task_stop[task]; ++p0) {
            double acc[1];
            acc[0] = 0.0;
            const int64 end1 = (int64)pos1[p0 + 1];
            for (int64 p1 = (int64)pos1[p0]; p1 < end1; ++p1) {
                const int64 col = (int64)crd1[p1];
                const double value = values[p1];
                acc[0] += value * x[col];
            }
            if (beta == 0.0) {
                y[p0] = alpha * acc[0];
            } else {
                y[p0] = alpha * acc[0] + beta * y[p0];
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
    double alpha;
    const int32* crd1;
    const int32* pos1;
    const double* values;
    const double* x;
    double* y;
    const int64* task_start;
    const int64* task_stop;
};

void product(const struct arguments* a) {
    if (a->threads > 1) {
        #pragma omp parallel num_threads(a->threads)
        product_work(a->rows, a->cols, a->tasks, a->beta, a->alpha, a->crd1, a->pos1, a->values, a->x, a->y, a->task_start, a->task_stop);
    } else {
        product_work(a->rows, a->cols, a->tasks, a->beta, a->alpha, a->crd1, a->pos1, a->values, a->x, a->y, a->task_start, a->task_stop);
    }
}
