// ust-dist emit --target c --format 'dia_i {symmetric, values: dictionary}'
// format:    dia_i {values: dictionary, symmetric} = (i, j) -> (j - i: compressed, i: range) {values: dictionary, symmetric}
// operation: y = alpha * A x + beta * y, in float64
// schedule:  tasks-rows32

typedef unsigned char boolean;
typedef int int32;
typedef long long int64;
typedef unsigned char uint8;
typedef unsigned long long uint64;
static inline double double_unless_nan(double a, double then, double otherwise) { return a == a ? then : otherwise; }
#ifndef VECTOR_BYTES
#if defined __AVX512F__
#define VECTOR_BYTES 64
#elif defined __AVX__
#define VECTOR_BYTES 32
#else
#define VECTOR_BYTES 16
#endif
#endif
static inline uint8 uint8_of_lane(const uint8* first, int64 lane, int64 lanes) {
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
    const uint8* __restrict__ codes,
    const int32* __restrict__ crd0,
    const int32* __restrict__ pos0,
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
        double watch[32];
        #pragma GCC unroll 32
        for (int64 n = 0; n < 32; n += double_x8_lanes) {
            *(double_x8*)&watch[n] = 0.0 - (double_x8){0};
        }
        // From first to last, no diagonal leaves the matrix.
        const int64 first_of_band = (reach + 31) / 32;
        const int64 first = first_of_band < task_start[task] ? task_start[task] : (first_of_band < task_stop[task] ? first_of_band : task_stop[task]);
        const int64 last_of_band = ((rows < cols ? rows : cols) - reach) / 32;
        const int64 last = last_of_band < first ? first : (last_of_band < task_stop[task] ? last_of_band : task_stop[task]);
        for (int64 edge = 0; edge < 2; ++edge) {
            const int64 low = edge > 0 ? last : task_start[task];
            const int64 high = edge > 0 ? task_stop[task] : first;
            if (__builtin_expect(low < high, 0)) {
                for (int64 item = low; item < high; ++item) {
                    double acc[32];
                    #pragma GCC unroll 32
                    for (int64 n = 0; n < 32; n += double_x8_lanes) {
                        *(double_x8*)&acc[n] = 0.0 - (double_x8){0};
                    }
                    const int64 end0 = (int64)pos0[1];
                    for (int64 p0 = (int64)pos0[0]; p0 < end0; ++p0) {
                        const int64 diagonal = (int64)crd0[p0];
                        if (item * 32 >= 0 && item * 32 + 31 < rows && (item * 32 + diagonal >= 0 && item * 32 + 31 + diagonal < cols)) {
                            #pragma GCC unroll 32
                            for (int64 row_within = 0; row_within < 32; row_within += double_x8_lanes) {
                                const int64 p1 = p0 * rows + (item * 32 + row_within);
                                const int64 from = item * 32 + row_within + diagonal;
                                double_x8 gathered;
                                #pragma GCC unroll 16
                                for (int64 l = 0; l < double_x8_lanes; ++l) gathered[l] = values[uint8_of_lane(&codes[p1], l, double_x8_lanes)];
                                const double_x8 value = gathered;
                                *(double_x8*)&acc[row_within] += value * *(const double_x8*)&x[from];
                            }
                        } else {
                            for (int64 row_within = 0; row_within < 32; ++row_within) {
                                if (item * 32 + row_within >= 0 && item * 32 + row_within < rows && (item * 32 + row_within + diagonal >= 0 && item * 32 + row_within + diagonal < cols)) {
                                    const int64 p1 = p0 * rows + (item * 32 + row_within);
                                    const int64 from = item * 32 + row_within + diagonal;
                                    const double value = values[codes[p1]];
                                    acc[row_within] += value * x[from];
                                }
                            }
                        }
                    }
                    // The mirror image of the stored triangle
                    const int64 end0_2 = (int64)pos0[1];
                    for (int64 p0 = (int64)pos0[0]; p0 < end0_2; ++p0) {
                        const int64 diagonal = (int64)crd0[p0];
                        if (diagonal != 0) {
                            if (item * 32 - diagonal >= 0 && item * 32 + 31 - diagonal < rows && (item * 32 >= 0 && item * 32 + 31 < cols)) {
                                #pragma GCC unroll 32
                                for (int64 col_within = 0; col_within < 32; col_within += double_x8_lanes) {
                                    const int64 p1 = p0 * rows + (item * 32 + col_within - diagonal);
                                    const int64 from = item * 32 + col_within - diagonal;
                                    double_x8 gathered;
                                    #pragma GCC unroll 16
                                    for (int64 l = 0; l < double_x8_lanes; ++l) gathered[l] = values[uint8_of_lane(&codes[p1], l, double_x8_lanes)];
                                    const double_x8 value = gathered;
                                    *(double_x8*)&acc[col_within] += value * *(const double_x8*)&x[from];
                                }
                            } else {
                                for (int64 col_within = 0; col_within < 32; ++col_within) {
                                    if (item * 32 + col_within - diagonal >= 0 && item * 32 + col_within - diagonal < rows && (item * 32 + col_within >= 0 && item * 32 + col_within < cols)) {
                                        const int64 p1 = p0 * rows + (item * 32 + col_within - diagonal);
                                        const int64 from = item * 32 + col_within - diagonal;
                                        const double value = values[codes[p1]];
                                        acc[col_within] += value * x[from];
                                    }
                                }
                            }
                        }
                    }
                    #pragma GCC unroll 32
                    for (int64 n = 0; n < 32; n += double_x8_lanes) {
                        *(double_x8*)&watch[n] += *(const double_x8*)&acc[n];
                    }
                    if (item * 32 + 31 >= 0 && item * 32 + 31 < rows) {
                        if (beta == 0.0) {
                            #pragma GCC unroll 32
                            for (int64 within = 0; within < 32; within += double_x8_lanes) {
                                const int64 to = item * 32 + within;
                                *(double_x8*)&y[to] = alpha * *(const double_x8*)&acc[within];
                            }
                        } else {
                            #pragma GCC unroll 32
                            for (int64 within = 0; within < 32; within += double_x8_lanes) {
                                const int64 to = item * 32 + within;
                                *(double_x8*)&y[to] = double_x8_unless_nan(*(const double_x8*)&acc[within], alpha * *(const double_x8*)&acc[within] + beta * *(const double_x8*)&y[to], *(const double_x8*)&y[to]);
                            }
                        }
                    } else {
                        if (beta == 0.0) {
                            for (int64 within = 0; within < 32; ++within) {
                                if (item * 32 + within >= 0 && item * 32 + within < rows) {
                                    const int64 to = item * 32 + within;
                                    y[to] = alpha * acc[within];
                                }
                            }
                        } else {
                            for (int64 within = 0; within < 32; ++within) {
                                if (item * 32 + within >= 0 && item * 32 + within < rows) {
                                    const int64 to = item * 32 + within;
                                    y[to] = double_unless_nan(acc[within], alpha * acc[within] + beta * y[to], y[to]);
                                }
                            }
                        }
                    }
                }
            }
            if (edge == 0) {
                for (int64 item = first; item < last; ++item) {
                    double acc[32];
                    #pragma GCC unroll 32
                    for (int64 n = 0; n < 32; n += double_x8_lanes) {
                        *(double_x8*)&acc[n] = 0.0 - (double_x8){0};
                    }
                    const int64 end0 = (int64)pos0[1];
                    for (int64 p0 = (int64)pos0[0]; p0 < end0; ++p0) {
                        const int64 diagonal = (int64)crd0[p0];
                        #pragma GCC unroll 32
                        for (int64 row_within = 0; row_within < 32; row_within += double_x8_lanes) {
                            const int64 p1 = p0 * rows + (item * 32 + row_within);
                            const int64 from = item * 32 + row_within + diagonal;
                            double_x8 gathered;
                            #pragma GCC unroll 16
                            for (int64 l = 0; l < double_x8_lanes; ++l) gathered[l] = values[uint8_of_lane(&codes[p1], l, double_x8_lanes)];
                            const double_x8 value = gathered;
                            *(double_x8*)&acc[row_within] += value * *(const double_x8*)&x[from];
                        }
                    }
                    // The mirror image of the stored triangle
                    const int64 end0_2 = (int64)pos0[1];
                    for (int64 p0 = (int64)pos0[0]; p0 < end0_2; ++p0) {
                        const int64 diagonal = (int64)crd0[p0];
                        if (diagonal != 0) {
                            #pragma GCC unroll 32
                            for (int64 col_within = 0; col_within < 32; col_within += double_x8_lanes) {
                                const int64 p1 = p0 * rows + (item * 32 + col_within - diagonal);
                                const int64 from = item * 32 + col_within - diagonal;
                                double_x8 gathered;
                                #pragma GCC unroll 16
                                for (int64 l = 0; l < double_x8_lanes; ++l) gathered[l] = values[uint8_of_lane(&codes[p1], l, double_x8_lanes)];
                                const double_x8 value = gathered;
                                *(double_x8*)&acc[col_within] += value * *(const double_x8*)&x[from];
                            }
                        }
                    }
                    #pragma GCC unroll 32
                    for (int64 n = 0; n < 32; n += double_x8_lanes) {
                        *(double_x8*)&watch[n] += *(const double_x8*)&acc[n];
                    }
                    if (beta == 0.0) {
                        #pragma GCC unroll 32
                        for (int64 within = 0; within < 32; within += double_x8_lanes) {
                            const int64 to = item * 32 + within;
                            *(double_x8*)&y[to] = alpha * *(const double_x8*)&acc[within];
                        }
                    } else {
                        #pragma GCC unroll 32
                        for (int64 within = 0; within < 32; within += double_x8_lanes) {
                            const int64 to = item * 32 + within;
                            *(double_x8*)&y[to] = double_x8_unless_nan(*(const double_x8*)&acc[within], alpha * *(const double_x8*)&acc[within] + beta * *(const double_x8*)&y[to], *(const double_x8*)&y[to]);
                        }
                    }
                }
            }
        }
        const double total = watch[0] + watch[1] + watch[2] + watch[3] + watch[4] + watch[5] + watch[6] + watch[7] + watch[8] + watch[9] + watch[10] + watch[11] + watch[12] + watch[13] + watch[14] + watch[15] + watch[16] + watch[17] + watch[18] + watch[19] + watch[20] + watch[21] + watch[22] + watch[23] + watch[24] + watch[25] + watch[26] + watch[27] + watch[28] + watch[29] + watch[30] + watch[31];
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
    const uint8* __restrict__ codes,
    const int32* __restrict__ crd0,
    const int32* __restrict__ pos0,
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
            for (int64 item = task_start[task]; item < task_stop[task]; ++item) {
                double acc[32];
                for (int64 n = 0; n < 32; ++n) {
                    acc[n] = 0.0;
                }
                double acc_2[32];
                for (int64 n = 0; n < 32; ++n) {
                    acc_2[n] = 0.0;
                }
                const int64 end0 = (int64)pos0[1];
                for (int64 p0 = (int64)pos0[0]; p0 < end0; ++p0) {
                    const int64 diagonal = (int64)crd0[p0];
                    for (int64 row_within = 0; row_within < 32; ++row_within) {
                        if (item * 32 + row_within >= 0 && item * 32 + row_within < rows && (item * 32 + row_within + diagonal >= 0 && item * 32 + row_within + diagonal < cols)) {
                            const int64 p1 = p0 * rows + (item * 32 + row_within);
                            const int64 from = item * 32 + row_within + diagonal;
                            const double value = values[codes[p1]];
                            acc[row_within] += value * x[from];
                            if (present[p1 / 8] & 128 >> p1 % 8) {
                                acc_2[row_within] += value * x[from];
                            }
                        }
                    }
                }
                const int64 end0_2 = (int64)pos0[1];
                for (int64 p0 = (int64)pos0[0]; p0 < end0_2; ++p0) {
                    const int64 diagonal = (int64)crd0[p0];
                    if (diagonal != 0) {
                        for (int64 col_within = 0; col_within < 32; ++col_within) {
                            if (item * 32 + col_within - diagonal >= 0 && item * 32 + col_within - diagonal < rows && (item * 32 + col_within >= 0 && item * 32 + col_within < cols)) {
                                const int64 p1 = p0 * rows + (item * 32 + col_within - diagonal);
                                const int64 from = item * 32 + col_within - diagonal;
                                const double value = values[codes[p1]];
                                acc[col_within] += value * x[from];
                                if (present[p1 / 8] & 128 >> p1 % 8) {
                                    acc_2[col_within] += value * x[from];
                                }
                            }
                        }
                    }
                }
                if (beta == 0.0) {
                    for (int64 within = 0; within < 32; ++within) {
                        if (acc[within] != acc[within] && (item * 32 + within >= 0 && item * 32 + within < rows)) {
                            const int64 to = item * 32 + within;
                            y[to] = alpha * acc_2[within];
                        }
                    }
                } else {
                    for (int64 within = 0; within < 32; ++within) {
                        if (acc[within] != acc[within] && (item * 32 + within >= 0 && item * 32 + within < rows)) {
                            const int64 to = item * 32 + within;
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
    const uint8* codes;
    const int32* crd0;
    const int32* pos0;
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
            product_work(a->rows, a->cols, a->tasks, a->reach, a->beta, a->alpha, a->codes, a->crd0, a->pos0, a->present, a->values, a->x, a->y, a->task_start, a->task_stop, a->nonfinite);
            mend_work(a->rows, a->cols, a->tasks, a->reach, a->beta, a->alpha, a->codes, a->crd0, a->pos0, a->present, a->values, a->x, a->y, a->task_start, a->task_stop, a->nonfinite);
        }
    } else {
        product_work(a->rows, a->cols, a->tasks, a->reach, a->beta, a->alpha, a->codes, a->crd0, a->pos0, a->present, a->values, a->x, a->y, a->task_start, a->task_stop, a->nonfinite);
        mend_work(a->rows, a->cols, a->tasks, a->reach, a->beta, a->alpha, a->codes, a->crd0, a->pos0, a->present, a->values, a->x, a->y, a->task_start, a->task_stop, a->nonfinite);
    }
}
