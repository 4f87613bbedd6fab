/* ---------- Running it ---------- */

#define LOWEST (-32767 - 1) /* of a membrane that saturates */
#define HIGHEST 32767
#define FRAME (layers[0].size)

static int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
static int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }
static int64_t at(const struct numbers *numbers, int32_t i)
{
    return numbers->values[i / numbers->repeat % numbers->count];
}

static int in_range(const int32_t *sample)
{
    for (int32_t i = 0; i < NET_SAMPLE; i++)
        if (sample[i] < at(&lowest_input, i % FRAME) || sample[i] > at(&highest_input, i % FRAME))
            return 0;
    return 1;
}

/* Output i of a convolution, a matrix or a pool. Negative weights read `opposite`, and all else reads `same`. */
static value window(const struct layer *layer, int32_t i, const value *same, const value *opposite)
{
    const struct axis *rows = &layer->rows, *columns = &layer->columns;
    const int32_t channel = i / columns->size / rows->size, plane = rows->taken * columns->taken;
    const int32_t start = channel / layer->channels_in_group * layer->channels_read * plane;
    value result = 0;
    int empty = 1;
    for (int32_t tap = 0; tap < rows->kernel * columns->kernel; tap++) {
        const int32_t row = i / columns->size % rows->size * rows->stride - rows->padding
                            + tap / columns->kernel * rows->dilation;
        const int32_t column = i % columns->size * columns->stride - columns->padding
                               + tap % columns->kernel * columns->dilation;
        if (row < 0 || row >= rows->taken || column < 0 || column >= columns->taken)
            continue;
        int32_t place = start + row * columns->taken + column;
        if (layer->kind == WEIGH) {
            const weight *w = layer->weights + (channel * rows->kernel * columns->kernel + tap) * layer->channels_read;
            for (int32_t read = 0; read < layer->channels_read; read++, place += plane)
                result += w[read] * (w[read] < 0 ? opposite : same)[place];
        } else if (layer->kind == SUM_POOL) {
            result += same[place];
        } else if (empty || same[place] > result) {
            result = same[place];
        }
        empty = 0;
    }
    return result;
}

/* A layer without memory, with its bias so many times. `same` and `opposite` hold the outputs of all layers.
 * Given the lower and the upper bounds it gives lower bounds, and the other way round upper ones. */
static void apply(const struct layer *layer, const value *same, const value *opposite, int32_t biases, value *out)
{
    const int32_t source = layers[layer->source].first, other = layers[layer->other].first;
    for (int32_t i = 0; i < layer->size; i++) {
        if (layer->kind == PICK)
            out[i] = layer->picks[i] < 0 ? 0 : same[source + layer->picks[i]];
        else if (layer->kind == ADD)
            out[i] = same[source + i] + same[other + i];
        else if (layer->kind == SHIFT)
            out[i] = same[source + i];
        else
            out[i] = layer->factor * window(layer, i, same + source, opposite + source);
        if (layer->bias.values)
            out[i] += (value)(biases * at(&layer->bias, i));
    }
}

static int64_t charged(const struct neuron *neuron, int32_t i, int64_t carried, int64_t current)
{
    return carried * at(&neuron->leak, i) / 4096 + current;
}

/* `bar` is what a membrane must reach for its first spike. */
static int64_t spikes_of(const struct neuron *neuron, int64_t membrane, int64_t bar)
{
    if (membrane < bar || !neuron->most_spikes)
        return 0;
    return neuron->most_spikes == 1 ? 1 : smaller(membrane / bar, neuron->most_spikes);
}

static int64_t bar_after(const struct neuron *neuron, int32_t i, int64_t carried)
{
    const int64_t threshold = at(&neuron->threshold, i);
    return neuron->timing == WITHHELD && carried > threshold ? 2 * threshold : threshold;
}

static int64_t after_reset(const struct neuron *neuron, int32_t i, int64_t membrane, int64_t spikes)
{
    if (!neuron->hard_reset)
        return membrane - spikes * at(&neuron->reset, i);
    return spikes ? at(&neuron->reset, i) : membrane;
}

/* What a membrane carries into the next step. */
static int64_t carried_by(const struct neuron *neuron, int32_t i, int64_t membrane, int64_t spikes)
{
    if (neuron->timing != LATE)
        membrane = after_reset(neuron, i, membrane, spikes);
    return neuron->has_floor ? larger(membrane, at(&neuron->floor, i)) : membrane;
}

struct state {
    value carried, spikes;
};

/* One step of neuron i. It gives the membrane, and leaves the spikes in the state. */
static int64_t step_neuron(const struct neuron *neuron, int32_t i, int32_t t, struct state *state, int64_t current,
                           int saturates)
{
    const int64_t carried = t ? state->carried : at(&neuron->initial, i);
    int64_t membrane = charged(neuron, i, carried, current);
    if (saturates)
        membrane = larger(LOWEST, smaller(membrane, HIGHEST));
    if (neuron->timing == LATE && t)
        membrane = after_reset(neuron, i, membrane, state->spikes);
    state->spikes = (value)spikes_of(neuron, membrane, bar_after(neuron, i, carried));
    state->carried = (value)carried_by(neuron, i, membrane, state->spikes);
    return membrane;
}

static value outputs[VALUES];
static struct state states[NEURON_COUNT];

static void step_neurons(const struct layer *layer, int32_t t)
{
    const struct neuron *neuron = layer->neuron;
    for (int32_t i = 0; i < layer->size; i++) {
        struct state *state = &states[neuron->first + i];
        const value current = outputs[layers[layer->source].first + i];
        const int64_t membrane = step_neuron(neuron, i, t, state, current, neuron->saturates);
        outputs[layer->first + i] = neuron->puts_out_membrane ? (value)membrane : state->spikes;
    }
}

/* The readout up to step t, from that up to the step before. */
static int64_t read_out(int32_t t, int64_t so_far, int64_t now)
{
    if (!t || readout == LAST_STEP)
        return now;
    return readout == TOTAL ? so_far + now : larger(so_far, now);
}

int net_classify(const int32_t sample[NET_SAMPLE], int64_t logits[NET_CLASSES])
{
    int best = 0;
    if (!in_range(sample))
        return -1;
    for (int32_t t = 0; t < NET_STEPS; t++) {
        for (int32_t i = 0; i < FRAME; i++)
            outputs[i] = sample[NET_FRAMES * t * FRAME + i];
        for (const struct layer *layer = layers + 1; layer < layers + LAYERS; layer++) {
            if (layer->kind == NEURONS)
                step_neurons(layer, t);
            else if (!t || !layer->constant)
                apply(layer, outputs, outputs, 1, outputs + layer->first);
        }
        for (int c = 0; c < NET_CLASSES; c++)
            logits[c] = read_out(t, t ? logits[c] : 0, outputs[layers[LAYERS - 1].first + c]);
    }
    for (int c = 1; c < NET_CLASSES; c++)
        if (logits[c] > logits[best])
            best = c;
    return best;
}

#ifndef NET_NO_PROOF

/* ---------- Proving a class ----------
 *
 * Every output gets bounds on its value at the present step, and on its sum over the steps so far. A linear
 * layer maps sums to sums. So where spikes are bounded by their counts, it is never asked when each one came.
 */

struct range {
    int64_t low, high;
};

static value step_low[VALUES], step_high[VALUES], sum_low[VALUES], sum_high[VALUES];
static struct range steps_added[ONLY_COUNTS ? 1 : VALUES]; /* a second bound on the sums */
static uint8_t has_own_sums[LAYERS];                      /* They are tighter than its steps add up to. */

static union {
    struct charging {
        struct range count, lift;
        int64_t gained, lost;
    } by_charge;
    struct running {
        struct state low, high;
        value fewest, most;
    } by_runs[2];
} countings[NEURON_COUNT];

static struct stepping {
    struct range membrane, spikes, bar, count;
} steppings[ONLY_COUNTS ? 1 : NEURON_COUNT];

static struct range between(int64_t low, int64_t high)
{
    struct range range;
    range.low = low;
    range.high = high;
    return range;
}

static struct range common(struct range a, struct range b)
{
    return between(larger(a.low, b.low), smaller(a.high, b.high));
}

static struct range sum_of(int32_t place)
{
    const struct range sum = between(sum_low[place], sum_high[place]);
    return ONLY_COUNTS ? sum : common(sum, steps_added[ONLY_COUNTS ? 0 : place]);
}

/* Store an output's bounds at step t. Its own bounds on the sum, if it has any, narrow those on the step. */
static void record(int32_t place, int32_t t, struct range step, const struct range *own)
{
    const struct range before = t ? between(sum_low[place], sum_high[place]) : between(0, 0);
    const struct range sum = own ? *own : between(before.low + step.low, before.high + step.high);
    step = common(step, between(sum.low - before.high, sum.high - before.low));
    step_low[place] = (value)step.low;
    step_high[place] = (value)step.high;
    sum_low[place] = (value)sum.low;
    sum_high[place] = (value)sum.high;
    if (!ONLY_COUNTS) {
        struct range *added = &steps_added[ONLY_COUNTS ? 0 : place];
        *added = t ? between(added->low + step.low, added->high + step.high) : step;
    }
}

/* The spikes so far of a neuron that loses no charge. They never fall when the charge so far rises, so the two
 * ends of the charge bound them. Saturation may have added `gained` or taken `lost`, and a floor added `lift`. */
static struct range count_by_charge(const struct neuron *neuron, int32_t i, int32_t t, struct range charge)
{
    struct charging *c = &countings[neuron->first + i].by_charge;
    const int64_t reset = at(&neuron->reset, i), threshold = at(&neuron->threshold, i);
    int64_t low = charge.low + at(&neuron->initial, i), high = charge.high + at(&neuron->initial, i);
    if (!t) {
        c->count = c->lift = between(0, 0);
        c->gained = c->lost = 0;
    }
    if (neuron->charge_may_saturate) {
        const int64_t gained = LOWEST - (low - c->lost - reset * c->count.high);
        c->lost = larger(c->lost, high + c->gained + c->lift.high - reset * c->count.low - HIGHEST);
        c->gained = larger(c->gained, gained);
    }
    low -= c->lost;
    high += c->gained;
    c->count.low += spikes_of(neuron, low + c->lift.low - reset * c->count.low, threshold);
    c->count.high += spikes_of(neuron, high + c->lift.high - reset * c->count.high, threshold);
    if (neuron->has_floor) {
        c->lift.low = larger(c->lift.low, at(&neuron->floor, i) - (high - reset * c->count.low));
        c->lift.high = larger(c->lift.high, at(&neuron->floor, i) - (low - reset * c->count.high));
    }
    return c->count;
}

/* The same where more current at every step never gives fewer spikes so far, so that two plain runs bound them. */
static struct range count_by_runs(const struct neuron *neuron, int32_t i, int32_t t, struct range current)
{
    struct range count = between(INT64_MAX, 0);
    for (int saturates = 0; saturates <= neuron->may_saturate; saturates++) {
        struct running *run = &countings[neuron->first + i].by_runs[saturates];
        step_neuron(neuron, i, t, &run->low, current.low, saturates);
        step_neuron(neuron, i, t, &run->high, current.high, saturates);
        run->fewest = (t ? run->fewest : 0) + run->low.spikes;
        run->most = (t ? run->most : 0) + run->high.spikes;
        count = between(smaller(count.low, run->fewest), larger(count.high, run->most));
    }
    return count;
}

/* One step of any neuron. The last membrane is cut into the parts that fired differently: those with the fewest
 * and the most spikes, and their neighbours, which bound all between. They go their own ways and are joined. */
static struct stepping *bound_step(const struct neuron *neuron, int32_t i, int32_t t, struct range current)
{
    struct stepping *s = &steppings[ONLY_COUNTS ? 0 : neuron->first + i];
    struct range carried = between(INT64_MAX, INT64_MIN), membrane = carried;
    if (!t)
        s->spikes = s->count = between(0, 0);
    for (int part = 0; part < 4; part++) {
        const int64_t fewest = s->spikes.low, most = s->spikes.high;
        const int64_t spikes = part < 2 ? smaller(fewest + part, most) : larger(most - (part - 2), fewest);
        int64_t low = at(&neuron->initial, i), high = low;
        if (t) {
            low = carried_by(neuron, i, spikes > fewest ? spikes * s->bar.low : s->membrane.low, spikes);
            high = carried_by(neuron, i, spikes < most ? (spikes + 1) * s->bar.high : s->membrane.high, spikes);
        }
        carried = between(smaller(carried.low, low), larger(carried.high, high));
        low = charged(neuron, i, low, current.low);
        high = charged(neuron, i, high, current.high);
        if (neuron->may_saturate) {
            low = smaller(low, HIGHEST);
            high = larger(high, LOWEST);
        }
        if (neuron->timing == LATE) {
            low = after_reset(neuron, i, low, spikes);
            high = after_reset(neuron, i, high, spikes);
        }
        membrane = between(smaller(membrane.low, low), larger(membrane.high, high));
    }
    s->membrane = membrane;
    s->bar = between(bar_after(neuron, i, carried.low), bar_after(neuron, i, carried.high));
    s->spikes = between(spikes_of(neuron, membrane.low, s->bar.high), spikes_of(neuron, membrane.high, s->bar.low));
    s->count = between(s->count.low + s->spikes.low, s->count.high + s->spikes.high);
    return s;
}

static void bound_neurons(const struct layer *layer, int32_t t)
{
    const struct neuron *neuron = layer->neuron;
    for (int32_t i = 0; i < layer->size; i++) {
        const int32_t source = layers[layer->source].first + i;
        struct range step = between(0, neuron->most_spikes), count = step;
        const struct range current = between(step_low[source], step_high[source]);
        if (neuron->counted == BY_CHARGE)
            count = count_by_charge(neuron, i, t, sum_of(source));
        if (neuron->counted == BY_RUNS)
            count = count_by_runs(neuron, i, t, current);
        if (!ONLY_COUNTS) {
            const struct stepping *s = bound_step(neuron, i, t, current);
            step = neuron->puts_out_membrane ? s->membrane : s->spikes;
            count = common(count, s->count);
        }
        record(layer->first + i, t, step, neuron->counted == BY_STEPS ? 0 : &count);
    }
}

static void bound_layer(int32_t number, int32_t t)
{
    static value new_low[WIDEST], new_high[WIDEST];
    const struct layer *layer = &layers[number];
    if (layer->kind == NEURONS) {
        has_own_sums[number] = layer->neuron->counted != BY_STEPS;
        bound_neurons(layer, t);
        return;
    }
    const int own = layer->kind != MAX_POOL && (has_own_sums[layer->source] || has_own_sums[layer->other]);
    has_own_sums[number] = (uint8_t)own;
    if (own) {
        apply(layer, sum_low, sum_high, t + 1, new_low);
        apply(layer, sum_high, sum_low, t + 1, new_high);
    }
    const int has_steps = !(own && ONLY_COUNTS);
    if (has_steps && (!t || !layer->constant)) {
        apply(layer, step_low, step_high, 1, step_low + layer->first);
        apply(layer, step_high, step_low, 1, step_high + layer->first);
    }
    for (int32_t i = 0; i < layer->size; i++) {
        const int32_t place = layer->first + i;
        const struct range sum = between(new_low[i], new_high[i]);
        const struct range step = has_steps ? between(step_low[place], step_high[place]) : between(INT64_MIN, INT64_MAX);
        record(place, t, step, own ? &sum : 0);
    }
}

/* The events of entry i up to frame `last`. */
static int64_t events_up_to(const int32_t *sample, int32_t i, int32_t last)
{
    int64_t events = 0;
    for (int32_t t = 0; t <= last && t < NET_STEPS; t++)
        events += sample[t * FRAME + i];
    return events;
}

/* An input may lie `radius` beyond `low` and `high`, within the range. Or else the events of `low` may move. */
struct threat {
    const int32_t *low, *high;
    int32_t radius, frames;
};

static void bound_input(const struct threat *threat, int32_t t)
{
    has_own_sums[0] = !threat->high;
    for (int32_t i = 0; i < FRAME; i++) {
        const int32_t place = NET_FRAMES * t * FRAME + i;
        if (threat->high) {
            const struct range box = between((int64_t)threat->low[place] - threat->radius,
                                             (int64_t)threat->high[place] + threat->radius);
            record(i, t, common(box, between(at(&lowest_input, i), at(&highest_input, i))), 0);
        } else {
            const struct range sum = between(events_up_to(threat->low, i, t + 1 < NET_STEPS ? t - threat->frames : t),
                                             events_up_to(threat->low, i, t + threat->frames));
            record(i, t, between(0, INT64_MAX), &sum);
        }
    }
}

/* What the readout makes of an output. For a peak, that is left to the caller. */
static struct range read_bounds(int32_t place)
{
    return readout == TOTAL ? sum_of(place) : between(step_low[place], step_high[place]);
}

/* The least lead of `label` over `rival`. A matrix's two rows are subtracted first, so what they share cancels. */
static int64_t least_lead(int label, int rival)
{
    const struct layer *head = &layers[LAYERS - 1];
    int64_t lead = 0;
    if (!DENSE_HEAD)
        return read_bounds(head->first + label).low - read_bounds(head->first + rival).high;
    for (int32_t i = 0; i < head->channels_read; i++) {
        const struct range x = read_bounds(layers[head->source].first + i);
        const int32_t w = head->weights[label * head->channels_read + i] - head->weights[rival * head->channels_read + i];
        lead += head->factor * (w * (w < 0 ? x.high : x.low));
    }
    if (head->bias.values)
        lead += (readout == TOTAL ? NET_STEPS : 1) * (at(&head->bias, label) - at(&head->bias, rival));
    return lead;
}

static int certify(const struct threat *threat, int label)
{
    static struct range peaks[NET_CLASSES];
    if (label < 0 || label >= NET_CLASSES)
        return 0;
    for (int32_t t = 0; t < NET_STEPS; t++) {
        bound_input(threat, t);
        for (int32_t number = 1; number < LAYERS; number++)
            bound_layer(number, t);
        for (int c = 0; readout == PEAK && c < NET_CLASSES; c++) {
            const struct range now = read_bounds(layers[LAYERS - 1].first + c);
            peaks[c] = between(read_out(t, peaks[c].low, now.low), read_out(t, peaks[c].high, now.high));
        }
    }
    for (int c = 0; c < NET_CLASSES; c++)
        if (c != label && (readout == PEAK ? peaks[label].low - peaks[c].high : least_lead(label, c)) <= 0)
            return 0;
    return 1;
}

int net_certify_linf(const int32_t sample[NET_SAMPLE], int32_t radius, int label)
{
    const struct threat threat = {sample, sample, radius, 0};
    return radius >= 0 && in_range(sample) && certify(&threat, label);
}

int net_certify_box(const int32_t low[NET_SAMPLE], const int32_t high[NET_SAMPLE], int label)
{
    const struct threat threat = {low, high, 0, 0};
    for (int32_t i = 0; i < NET_SAMPLE; i++)
        if (larger(low[i], at(&lowest_input, i % FRAME)) > smaller(high[i], at(&highest_input, i % FRAME)))
            return 0;
    return certify(&threat, label);
}

#if NET_EVENTS
int net_certify_shift(const int32_t sample[NET_SAMPLE], int32_t frames, int label)
{
    const struct threat threat = {sample, 0, 0, (int32_t)smaller(frames, NET_STEPS)};
    return frames >= 0 && in_range(sample) && certify(&threat, label);
}
#endif

#endif
