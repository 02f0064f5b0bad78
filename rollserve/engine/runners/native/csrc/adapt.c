/* Applies each row's adapter within a step. */
#include "step.h"

void embed_token(const Network *net, const Adapter *adapter, int token, float *restrict hidden) {
    static const EmbeddingChange unchanged;
    const EmbeddingChange *change = adapter ? &adapter->embedding : &unchanged;
    net->kernels->read_row(change->replacement.strips ? &change->replacement : &net->embedding, token, hidden);
    for (size_t r = 0; r < (size_t)change->rank; r++) {
        const float weight = change->shrunk[(size_t)token * change->rank + r];
        for (int i = 0; i < net->hidden_size; i++) hidden[i] += weight * change->expand[r * net->hidden_size + i];
    }
    for (int i = 0; change->gain && i < net->hidden_size; i++) hidden[i] *= change->gain[i];
}

const float *norm_for(const Step *step, int row, const float *norm) {
    const Adapter *adapter = step->adapters[row];
    for (int i = 0; adapter && i < adapter->num_norms; i++)
        if (adapter->norms[i].base == norm) return adapter->norms[i].replacement;
    return norm;
}

void add_runs(Step *step, Product *product, int first_row, int num_rows) {
    const Adapter **adapters = step->row_matrices ? step->routing.adapters : step->adapters;
    const int end = first_row + num_rows;
    product->runs = step->runs + step->num_runs;
    for (int row = first_row, next; step->batch->adapters && row < end; row = next) {
        for (next = row + 1; next < MIN(end, row + MAX_RUN_ROWS) && adapters[next] == adapters[row];) next++;
        const Change *change = adapters[row] ? adapters[row]->by_slot[product->matrix->slot] : NULL;
        if (!change) continue;
        step->runs[step->num_runs++] = (Run){change, row, next - row, step->shrunk + step->num_shrunk};
        step->num_shrunk += (size_t)(next - row) * SPLITS * change->num_shrunk;
        product->num_runs++;
    }
}

static void shrink_task(const void *context, int task) {
    const Step *step = context;
    const Run *run = &step->runs[task / SPLITS];
    if (!run->change->rank) return;
    const Change *next = task + 1 < step->num_runs * SPLITS ? step->runs[(task + 1) / SPLITS].change : NULL;
    const char *ahead =
        next && next->rank ? next->shrink + (task + 1) % SPLITS * split_bytes(next) : run->change->expand;
    const Rows input = float_input(step);
    step->network->kernels->shrink(run, task % SPLITS, input.data, input.stride, ahead);
}

void shrink_runs(Step *step) {
    if (!step->num_shrunk) return;
    pool_run(step->network->pool, shrink_task, step, step->num_runs * SPLITS);
    for (const Run *run = step->runs; run < step->runs + step->num_runs; run++) {
        const size_t count = run->change->num_shrunk;
        for (int r = 0; r < run->num_rows; r++) {
            float *restrict sums = run->shrunk + r * SPLITS * count;
            for (int split = 1; split < SPLITS; split++)
                for (size_t i = 0; i < count; i++) sums[i] += sums[split * count + i];
            for (size_t i = 0; i < count; i++) sums[i] *= run->change->scales[i];
        }
    }
}
