/* A layer's MLP, or its mixture of experts. Only the weights of experts that some token chose are read. */
#include "step.h"

/* Keeps the highest scores, best first. Whatever they are, NaN included, the experts are distinct and exist. */
static void choose_experts(const Step *step, int token) {
    const Network *net = step->network;
    const int count = net->experts_per_token;
    const float *scores = row_of(step->routing.scores, token);
    Choice *choices = step->routing.choices + token * count;
    for (int e = 0; e < net->num_experts; e++) {
        int slot = MIN(e, count);
        for (; slot > 0 && scores[e] > scores[choices[slot - 1].expert]; slot--)
            if (slot < count) choices[slot] = choices[slot - 1];
        if (slot < count) choices[slot].expert = e;
    }
    const float highest = scores[choices->expert];
    float total = 0;
    for (int i = 0; i < (net->renormalizes_experts ? count : net->num_experts); i++)
        total += expf(scores[net->renormalizes_experts ? choices[i].expert : i] - highest);
    for (int i = 0; i < count; i++) choices[i].weight = expf(scores[choices[i].expert] - highest) / total;
}

static void sort_by_expert(const Step *step, int num_choices) {
    const Network *net = step->network;
    const Routing *routing = &step->routing;
    int *ends = memset(routing->ends, 0, net->num_experts * sizeof *ends);
    for (int i = 0; i < num_choices; i++) ends[routing->choices[i].expert]++;
    for (int e = 0, first = 0; e < net->num_experts; e++) {
        const int count = ends[e];
        ends[e] = first;
        first += count;
    }
    for (int i = 0; i < num_choices; i++) {
        Choice *choice = &routing->choices[i];
        choice->row = ends[choice->expert]++;
        routing->tokens[choice->row] = i / net->experts_per_token;
        routing->experts[choice->row] = choice->expert;
        routing->adapters[choice->row] = step->adapters[i / net->experts_per_token];
    }
}

static void gather_row(const Step *step, int row) {
    const size_t bytes = step->network->hidden_size * sizeof(float);
    memcpy(row_of(step->routing.input, row), row_of(step->normed, step->routing.tokens[row]), bytes);
}

/* The order of the sum is that of the token's own choices, and so does not depend on the batch. */
static void mix_experts(const Step *step, int token) {
    const Network *net = step->network;
    float *restrict output = row_of(step->linear.output, token);
    if (step->linear.epilogue == STORE) memset(output, 0, net->hidden_size * sizeof(float));
    for (int slot = 0; slot < net->experts_per_token; slot++) {
        const Choice choice = step->routing.choices[token * net->experts_per_token + slot];
        const float *restrict computed = row_of(step->routing.output, choice.row);
        for (int i = 0; i < net->hidden_size; i++) output[i] += choice.weight * computed[i];
    }
}

/* `whole` has the input and the output of the products. `first` is the MLP whose weights are read first. */
static void apply_products(Step *step, void (*apply)(Step *, Linear), Linear whole, Rows gated, int first) {
    const Network *net = step->network;
    const Layer *layer = &net->layers[step->layer];
    const Matrices gates = {layer->gates, layer->num_mlps}, downs = {layer->downs, layer->num_mlps};
    const Matrices first_down = {layer->downs + first, 1};
    if (layer->ups) {
        const Matrices ups = {layer->ups, layer->num_mlps}, first_up = {layer->ups + first, 1};
        apply(step, (Linear){whole.input, whole.norm, gates, first_up, STORE, gated});
        apply(step, (Linear){whole.input, whole.norm, ups, first_down, TIMES, gated});
    } else {
        apply(step, (Linear){whole.input, whole.norm, gates, first_down, net->is_gated ? GATE : ACTIVATE, gated});
    }
    apply(step, (Linear){gated, NULL, downs, whole.upcoming, whole.epilogue, whole.output});
}

void apply_mlp(Step *step, Epilogue epilogue, Rows output, Matrices upcoming) {
    const Network *net = step->network;
    const Layer *layer = &net->layers[step->layer];
    const Routing *routing = &step->routing;
    const Linear whole = {step->hidden, layer->mlp_norm, .upcoming = upcoming, .epilogue = epilogue, .output = output};
    if (!layer->is_routed) {
        apply_products(step, apply_linear, whole, step->gated, 0);
        return;
    }
    const int num_tokens = step->num_rows;
    if (!num_tokens) return;
    const Matrices router = {&layer->router, 1};
    apply_linear(step, (Linear){step->hidden, layer->mlp_norm, router, router, STORE, routing->scores});
    for_each_row(step, choose_experts);

    step->num_rows = num_tokens * net->experts_per_token;
    sort_by_expert(step, step->num_rows);
    for_each_row(step, gather_row);
    const Linear routed = {routing->input, .upcoming = upcoming, .epilogue = STORE, .output = routing->output};
    apply_products(step, apply_experts, routed, routing->gated, routing->experts[0]);

    step->num_rows = num_tokens;
    step->linear = whole;
    for_each_row(step, mix_experts);
}
