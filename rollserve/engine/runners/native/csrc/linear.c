/* Shares the work on rows, and on the strips of matrices, among the threads. */
#include "step.h"

enum { ROWS_PER_TASK = 4 };

static void row_task(const void *context, int index) {
    const Step *step = context;
    int end = MIN(step->num_rows, (index + 1) * ROWS_PER_TASK);
    for (int row = index * ROWS_PER_TASK; row < end; row++) step->row_function(step, row);
}

void for_each_row(Step *step, RowFunction function) {
    step->row_function = function;
    pool_run(step->network->pool, row_task, step, CEIL_DIV(step->num_rows, ROWS_PER_TASK));
}

/* Normalizes a row of input if there is a norm, and gives it the order and the type that its matrix wants. */
static void prepare_row(const Step *step, int row) {
    const Network *net = step->network;
    const Linear *linear = &step->linear;
    const Matrix *matrix = linear->matrices.first + (step->row_matrices ? step->row_matrices[row] : 0);
    const float *norm = linear->norm ? norm_for(step, row, linear->norm) : NULL;
    float *input = row_of(float_input(step), row);
    if (norm) normalize(net, row_of(linear->input, row), norm, input);
    if (matrix->order) {
        float *reordered = row_of(step->reordered, row);
        for (int i = 0; i < matrix->num_inputs; i++) reordered[i] = input[matrix->order[i]];
        input = reordered;
    }
    if (matrix->activations == INTEGER) net->kernels->quantize(input, matrix, step->quantized + row, step->num_rows);
    if (matrix->activations == BFLOAT16)
        net->kernels->round_to_pairs(input, row_of(step->pairs, row), matrix->num_inputs);
}

/* Where prepare_row() leaves the floats for this matrix. */
static Rows prepared_rows(const Step *step, const Matrix *matrix) {
    if (matrix->activations == BFLOAT16) return step->pairs;
    return matrix->order ? step->reordered : float_input(step);
}

static bool share_input(const Matrix *a, const Matrix *b) {
    if (a->activations != b->activations || a->order != b->order) return false;
    return a->activations != INTEGER ||
           (a->longest_octet == b->longest_octet && has_half_scales(a) == has_half_scales(b));
}

static int num_bands(int num_rows) { return CEIL_DIV(num_rows, MAX_PRODUCT_ROWS); }

static int strips_of(Matrices matrices) {
    int count = 0;
    for (int i = 0; i < matrices.count; i++) count += num_strips(matrices.first + i);
    return count;
}

/* A job's tasks go through its strips, once for each band of its rows. */
static const Job *locate(const Step *step, int task, Part *part) {
    const Job *job = step->jobs + step->num_jobs - 1;
    while (job->first_task > task) job--;
    const int strips = num_strips(job->product.matrix), band_rows = CEIL_DIV(job->num_rows, num_bands(job->num_rows));
    const int first = (task - job->first_task) / strips * band_rows;
    *part = (Part){(task - job->first_task) % strips, job->first_row + first, MIN(band_rows, job->num_rows - first)};
    return job;
}

/* The weights that the thread of this task reads next, unless it steals another's task. */
static const char *weights_after(const Step *step, int task) {
    const Matrices upcoming = step->linear.upcoming;
    int strip = pool_successor(step->network->pool, task, step->num_tasks, strips_of(upcoming));
    if (strip < 0) {
        Part part;
        const Job *job = locate(step, task + 1, &part);
        return weights_at(job->product.matrix, part.strip, 0);
    }
    const Matrix *matrix = upcoming.first;
    for (strip %= strips_of(upcoming); strip >= num_strips(matrix); matrix++) strip -= num_strips(matrix);
    return weights_at(matrix, strip, 0);
}

static void product_task(const void *context, int task) {
    const Step *step = context;
    Part part;
    const Job *job = locate(step, task, &part);
    part.next = weights_after(step, task);
    step->network->kernels->multiply(&job->product, part);
}

static void begin_jobs(Step *step, Linear linear, const int *row_matrices) {
    step->linear = linear, step->row_matrices = row_matrices;
    step->num_jobs = step->num_tasks = step->num_runs = 0;
    step->num_shrunk = 0;
}

static void add_job(Step *step, const Matrix *matrix, int first_row, int num_rows, Rows output) {
    const Rows input = prepared_rows(step, matrix), floats = float_input(step);
    Product product = {
        .matrix = matrix,
        .input = input.data,
        .input_stride = input.stride,
        .quantized = step->quantized,
        .num_rows = step->num_rows,
        .output = output.data,
        .output_stride = output.stride,
        .epilogue = step->linear.epilogue,
        .cap = step->linear.cap,
        .activation = step->network->activation,
        .floats = floats.data,
        .float_stride = floats.stride,
    };
    add_runs(step, &product, first_row, num_rows);
    step->jobs[step->num_jobs++] = (Job){product, first_row, num_rows, step->num_tasks};
    step->num_tasks += num_bands(num_rows) * num_strips(matrix);
}

static void run_jobs(Step *step) {
    shrink_runs(step);
    pool_run(step->network->pool, product_task, step, step->num_tasks);
}

/* Neighbours that want the same form of the input are computed together. */
void apply_linear(Step *step, Linear linear) {
    const Matrix *const end = linear.matrices.first + linear.matrices.count;
    for (const Matrix *first = linear.matrices.first, *m = first; m < end; first = m) {
        begin_jobs(step, linear, NULL);
        for (; m < end && share_input(first, m); linear.output.data += m++->num_outputs)
            add_job(step, m, 0, step->num_rows, linear.output);
        step->linear.matrices = (Matrices){first, (int)(m - first)};
        if (m < end) step->linear.upcoming = (Matrices){m, (int)(end - m)};
        if (linear.norm || first->order || first->activations != FLOAT32) for_each_row(step, prepare_row);
        run_jobs(step);
        linear.input = float_input(step), linear.norm = NULL;
    }
}

void apply_experts(Step *step, Linear linear) {
    const int *ends = step->routing.ends;
    begin_jobs(step, linear, step->routing.experts);
    for (int e = 0, first = 0; e < linear.matrices.count; first = ends[e++])
        if (ends[e] > first) add_job(step, linear.matrices.first + e, first, ends[e] - first, linear.output);
    for_each_row(step, prepare_row);
    run_jobs(step);
}
