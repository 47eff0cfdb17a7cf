/* Models with Hugging Face's names differ in how they store a tie, and in whether their experts are fused. */
#include "mapping/passes.h"
#include "model/architecture.h"
#include "tensor/region.h"

static const char EMBEDDING[] = "model.embed_tokens.weight", OUTPUT[] = "lm_head.weight";

const struct model *hf_tie_once(struct mapper *mapper, const struct model *model, struct error *err)
{
    const struct param *embedding = model_param(model, EMBEDDING), *output = model_param(model, OUTPUT);
    if (!architecture_ties(mapper->config) || !mapper_wants(mapper, embedding) || !mapper_wants(mapper, output))
        return model_hold(model);
    if (embedding->weight && output->weight && output->weight->tied_to == NONE && embedding->weight->tied_to == NONE &&
        !tensors_agree(embedding->weight->tensor, output->weight->tensor)) {
        error_set(err, EINVAL,
                  "config.json ties the output layer to the embedding, but the two differ; set tie_word_embeddings to "
                  "false there");
        return NULL;
    }
    /* The optimizer knows a tie under either name. */
    const struct param *kept = output->weight && !param_is_optimized(embedding) ? output : embedding;
    struct remake *remake = mapper_remake(mapper, model);
    int rc = 0;
    model_each_param (param, model) {
        if (rc == 0 && param == embedding)
            rc = remake_add(remake, &(struct recipe){.fqn = EMBEDDING, .sources = &kept, .count = 1}, err);
        else if (rc == 0 && param != output)
            rc = mapper_keep(mapper, remake, param, err);
    }
    return mapper_finish(remake, rc);
}

const struct model *hf_tie_twice(struct mapper *mapper, const struct model *model, struct error *err)
{
    const struct param *embedding = model_param(model, EMBEDDING);
    if (!architecture_ties(mapper->config) || !embedding || !embedding->weight || model_param(model, OUTPUT))
        return model_hold(model);
    struct remake *remake = mapper_remake(mapper, model);
    struct recipe second = {
        .fqn = OUTPUT, .sources = &embedding, .count = 1, .only_weight = true, .tied_to = EMBEDDING};
    int rc = 0;
    model_each_param (param, model)
        rc = rc < 0 ? rc : mapper_keep(mapper, remake, param, err);
    return mapper_finish(remake, rc < 0 ? rc : remake_add(remake, &second, err));
}

/* Gives a parameter that only the optimizer names this weight. */
static int add_with_weight(struct remake *remake, const struct param *param, struct tensor *tensor, struct error *err)
{
    struct arena *arena = remake_arena(remake);
    struct param *whole = arena_copy(arena, param, sizeof *param);
    struct entry weight = {.role = ROLE_MODEL,
                           .path = path_of_weight(arena, param->fqn),
                           .tensor = tensor,
                           .form = FORM_POINT,
                           .tied_to = NONE,
                           .saved_key = ""};
    whole->weight = arena_copy(arena, &weight, sizeof weight);
    const struct param *source = whole;
    return remake_add(remake, &(struct recipe){.fqn = param->fqn, .sources = &source, .count = 1}, err);
}

const struct model *hf_fuse_weights(struct mapper *mapper, const struct model *model, struct error *err)
{
    struct remake *remake = mapper_remake(mapper, model);
    named_tensors saved = {0}, trained = {0};
    struct map added = {0};
    model_each_param (param, model)
        if (param->weight)
            vec_push(&saved, (struct named_tensor){.name = param->fqn, .tensor = param->weight->tensor});
    int rc = architecture_to_trained(mapper->config, &saved, remake_arena(remake), &trained, err);
    for (size_t i = 0; rc == 0 && i < trained.count; i++) {
        const struct param *param = model_param(model, trained.at[i].name);
        rc = !param          ? remake_add_weight(remake, trained.at[i].name, trained.at[i].tensor, err)
             : param->weight ? mapper_keep(mapper, remake, param, err)
                             : add_with_weight(remake, param, trained.at[i].tensor, err);
        map_put(&added, trained.at[i].name, model);
    }
    model_each_param (param, model)
        if (rc == 0 && (!param->weight || param->state_count) && !map_get(&added, param->fqn))
            rc = mapper_keep(mapper, remake, param, err);
    vec_free(&saved);
    vec_free(&trained);
    map_free(&added);
    return mapper_finish(remake, rc);
}
