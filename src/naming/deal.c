/* Deals weights out to the ids of optimizers. Each group lists its members in the model's order, no weight is in two
 * groups, and any may be in none, as a frozen one is. The ids get names only if just one deal fits the shapes. */
#include "base/checked.h"
#include "format/claims.h"
#include "model/states.h"
#include "naming/namer.h"

/* The search can take exponential time, so it gives up after this many steps, and some more for each weight. */
enum { MOST_STEPS = 1 << 22, STEPS_PER_WEIGHT = 32 };

struct seat {
    struct owner *owner;
    const struct optimizer *optimizer;
    size_t latest; /* The last weight that it can take and still leave enough for the rest of its group. */
    size_t taken;
};

/* The seats of one group, of which those before `next` have a weight. */
struct hand {
    size_t next, end;
};

struct dealer {
    const struct namer *namer;
    const struct candidate_weight *weights;
    size_t weight_count;
    VEC(struct seat) seats;
    VEC(struct hand) hands;
    size_t *choices; /* For each weight, the hand that has it. One past the last hand means none. */
    int64_t steps_left;
};

const struct saved_state *misfit(const struct owner *owner, const struct weight *weight)
{
    const struct tensor *parameter = weight->item->tensor;
    vec_each (state, &owner->states) {
        const struct tensor *tensor = state->item->tensor;
        if (parameter && tensor && state_is_known(state->name) &&
            state_form_of(state->name, &tensor->shape, &parameter->shape) == FORM_UNKNOWN)
            return state;
    }
    return NULL;
}

/* DeepSeek's router keeps a bias that no optimizer steps. */
bool could_be_trained(const struct weight *weight)
{
    return !weight->tied_to && !name_is_rank_local(weight->fqn) &&
           !text_has_suffix(weight->fqn, ".e_score_correction_bias") &&
           dtype_is_float(dtype_part(weight->item->tensor->dtype));
}

static bool could_take(const struct dealer *dealer, const struct seat *seat, size_t number)
{
    const struct candidate_weight *candidate = &dealer->weights[number];
    if ((candidate->group != NONE && candidate->group != seat->owner->group) || misfit(seat->owner, candidate->weight))
        return false;
    vec_each (state, &seat->owner->states) /* In rank files, a sharded state has a sharded parameter. */
        if (seat->optimizer->part->from_ranks && dealer->namer->model_part->from_ranks && state_is_known(state->name) &&
            state->item->sharded != candidate->weight->item->sharded)
            return false;
    return true;
}

static void add_seats(struct dealer *dealer, const struct optimizer *optimizer)
{
    vec_each (owner, &optimizer->owners) {
        if (owner == optimizer->owners.at || (*owner)->group != owner[-1]->group)
            vec_push(&dealer->hands, (struct hand){.next = dealer->seats.count});
        vec_push(&dealer->seats, (struct seat){.owner = *owner, .optimizer = optimizer});
        dealer->hands.at[dealer->hands.count - 1].end = dealer->seats.count;
    }
}

/* Returns false if some group cannot be filled even by itself. */
static bool find_latest(struct dealer *dealer)
{
    vec_each (hand, &dealer->hands) {
        size_t seat = hand->end;
        for (size_t w = dealer->weight_count; seat > hand->next && w-- > 0 && dealer->steps_left-- > 0;)
            if (could_take(dealer, &dealer->seats.at[seat - 1], w))
                dealer->seats.at[--seat].latest = w;
        if (seat > hand->next)
            return false;
    }
    return true;
}

/* Gives the first choice for a weight, from `first` on, that leaves every group a chance; SIZE_MAX if there is none. */
static size_t next_choice(struct dealer *dealer, size_t weight, size_t first)
{
    size_t count = dealer->hands.count, needy = SIZE_MAX;
    dealer->steps_left -= 1 + (int64_t)count;
    for (size_t h = 0; h < count; h++) {
        const struct hand *hand = &dealer->hands.at[h];
        if (hand->next == hand->end || dealer->seats.at[hand->next].latest != weight)
            continue;
        if (needy != SIZE_MAX || h < first)
            return SIZE_MAX;
        needy = h;
    }
    if (needy != SIZE_MAX)
        return needy;
    for (size_t h = first; h < count; h++) {
        const struct hand *hand = &dealer->hands.at[h];
        if (hand->next < hand->end && could_take(dealer, &dealer->seats.at[hand->next], weight))
            return h;
    }
    return first <= count ? count : SIZE_MAX;
}

static void record_deal(struct dealer *dealer)
{
    vec_each (seat, &dealer->seats)
        seat->owner->fqn = dealer->weights[seat->taken].weight->fqn;
}

/* Searches depth first. No seat is let past its latest weight, so all are filled once the weights run out. */
static enum deal search(struct dealer *dealer)
{
    bool found = false;
    for (size_t weight = 0, first = 0; dealer->steps_left > 0;) {
        size_t choice = weight < dealer->weight_count ? next_choice(dealer, weight, first) : SIZE_MAX;
        if (choice != SIZE_MAX) {
            if (choice < dealer->hands.count)
                dealer->seats.at[dealer->hands.at[choice].next++].taken = weight;
            dealer->choices[weight++] = choice;
            first = 0;
            continue;
        }
        if (weight == dealer->weight_count) {
            if (found)
                return DEAL_SEVERAL;
            record_deal(dealer);
            found = true;
        }
        if (weight == 0)
            return found ? DEAL_ONE : DEAL_NONE;
        choice = dealer->choices[--weight];
        if (choice < dealer->hands.count)
            dealer->hands.at[choice].next--;
        first = choice + 1;
    }
    return DEAL_SEVERAL;
}

/* With states of unknown meaning alone, no shape has had a say. */
static bool has_evidence(const struct namer *namer, const struct optimizer *optimizer)
{
    vec_each (owner, &optimizer->owners) {
        const struct weight *weight = map_get(&namer->weights_by_fqn, (*owner)->fqn);
        if (!(*owner)->states.count)
            return true;
        vec_each (state, &(*owner)->states)
            if (state_is_known(state->name) ||
                (state->item->tensor && shape_equal(&state->item->tensor->shape, &weight->item->tensor->shape)))
                return true;
    }
    return false;
}

enum deal deal_weights(const struct namer *namer, const candidate_weights *weights)
{
    struct dealer dealer = {
        .namer = namer,
        .weights = weights->at,
        .weight_count = weights->count,
        .choices = xcalloc(weights->count + 1, sizeof *dealer.choices),
        .steps_left = MOST_STEPS + STEPS_PER_WEIGHT * (int64_t)weights->count,
    };
    bool all_grouped = true;
    each_unnamed (optimizer, namer) {
        all_grouped &= optimizer->grouped == optimizer->owners.count;
        add_seats(&dealer, optimizer);
    }
    enum deal deal = all_grouped && find_latest(&dealer) ? search(&dealer) : DEAL_NONE;
    each_unnamed (optimizer, namer)
        if (deal == DEAL_ONE && !has_evidence(namer, optimizer))
            deal = DEAL_SEVERAL;
    vec_free(&dealer.seats);
    vec_free(&dealer.hands);
    free(dealer.choices);
    return deal;
}
