// ust-dist emit --target c --format csr --checked
// format:    csr = (i, j) -> (i: dense, j: compressed)
// operation: y = alpha * A x + beta * y, in float64
// schedule:  tasks

typedef int int32;
typedef long long int64;
static inline char* checked(const void* array, int64 index, int64 size, int64 length, int64 number, int64* fault) {
    if (index >= 0 && index < length) return (char*)array + index * size;
    if (__sync_bool_compare_and_swap(fault, 0, number)) { fault[1] = index; fault[2] = length; }
    return (char*)(fault + 4);  // a harmless place
}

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
    const int64* __restrict__ task_stop,
    int64 crd1_length,
    int64 pos1_length,
    int64 values_length,
    int64 x_length,
    int64 y_length,
    int64 task_start_length,
    int64 task_stop_length,
    int64* __restrict__ fault
) {
    #pragma omp for schedule(static) nowait
    for (int64 task = 0; task < tasks; ++task) {
        for (int64 p0 = (*(int64*)checked(task_start, task, sizeof(int64), task_start_length, 6, fault)); p0 < (*(int64*)checked(task_stop, task, sizeof(int64), task_stop_length, 7, fault)); ++p0) {
            double acc[1];
            (*(double*)checked(acc, 0, sizeof(double), 1, 8, fault)) = 0.0;
            const int64 end1 = (int64)(*(int32*)checked(pos1, p0 + 1, sizeof(int32), pos1_length, 2, fault));
            for (int64 p1 = (int64)(*(int32*)checked(pos1, p0, sizeof(int32), pos1_length, 2, fault)); p1 < end1; ++p1) {
                const int64 col = (int64)(*(int32*)checked(crd1, p1, sizeof(int32), crd1_length, 1, fault));
                const double value = (*(double*)checked(values, p1, sizeof(double), values_length, 3, fault));
                (*(double*)checked(acc, 0, sizeof(double), 1, 8, fault)) += value * (*(double*)checked(x, col, sizeof(double), x_length, 4, fault));
            }
            if (beta == 0.0) {
                (*(double*)checked(y, p0, sizeof(double), y_length, 5, fault)) = alpha * (*(double*)checked(acc, 0, sizeof(double), 1, 8, fault));
            } else {
                (*(double*)checked(y, p0, sizeof(double), y_length, 5, fault)) = alpha * (*(double*)checked(acc, 0, sizeof(double), 1, 8, fault)) + beta * (*(double*)checked(y, p0, sizeof(double), y_length, 5, fault));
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
    int64 crd1_length;
    int64 pos1_length;
    int64 values_length;
    int64 x_length;
    int64 y_length;
    int64 task_start_length;
    int64 task_stop_length;
    int64* fault;
};

void product(const struct arguments* a) {
    if (a->threads > 1) {
        #pragma omp parallel num_threads(a->threads)
        product_work(a->rows, a->cols, a->tasks, a->beta, a->alpha, a->crd1, a->pos1, a->values, a->x, a->y, a->task_start, a->task_stop, a->crd1_length, a->pos1_length, a->values_length, a->x_length, a->y_length, a->task_start_length, a->task_stop_length, a->fault);
    } else {
        product_work(a->rows, a->cols, a->tasks, a->beta, a->alpha, a->crd1, a->pos1, a->values, a->x, a->y, a->task_start, a->task_stop, a->crd1_length, a->pos1_length, a->values_length, a->x_length, a->y_length, a->task_start_length, a->task_stop_length, a->fault);
    }
}
