#include "convert/ties.h"

#include "base/checked.h"
#include "model/groups.h"
#include "tensor/region.h"

#define EMBEDDINGS                                                                                  \
    (const char *const[])                                                                           \
    {                                                                                               \
        "*embed_tokens.weight", "*wte.weight", "*word_embeddings.weight", "*tok_embeddings.weight", \
            "*embed_in.weight", "*embeddings.weight", NULL                                          \
    }
#define SHARED                                   \
    (const char *const[])                        \
    {                                            \
        "shared.weight", "*.shared.weight", NULL \
    }

/* The first row that fits a name counts. `head` matches the classes in a config's `architectures` that have the alias.
 */
static const struct {
    const char *alias;
    const char *const *owners;
    const char *head;
} USUAL_TIES[] = {
    {"lm_head.weight", SHARED, "*ForConditionalGeneration"},
    {"lm_head.weight", EMBEDDINGS, "*ForCausalLM"},
    {"lm_head.weight", EMBEDDINGS, "*LMHeadModel"},
    {"lm_head.weight", EMBEDDINGS, "*ForConditionalGeneration"},
    {"encoder.embed_tokens.weight", SHARED, "*T5*"},
    {"decoder.embed_tokens.weight", SHARED, "*T5*"},
    {"cls.predictions.decoder.weight", EMBEDDINGS, "BertFor[MP][ar][se]*"},
    {"cls.predictions.decoder.bias", (const char *const[]){"*cls.predictions.bias", NULL}, "BertFor[MP][ar][se]*"},
    {"lm_head.decoder.weight", EMBEDDINGS, "*RobertaForMaskedLM"},
    {"lm_head.decoder.bias", (const char *const[]){"*lm_head.bias", NULL}, "*RobertaForMaskedLM"},
    {"embed_out.weight", EMBEDDINGS, "GPTNeoXForCausalLM"},
    {"output.weight", EMBEDDINGS},
    {"proj_out.weight", EMBEDDINGS, "WhisperForConditionalGeneration"},
    {"vocab_projector.weight", EMBEDDINGS, "DistilBertForMaskedLM"},
};

static bool ends_in_name(const char *fqn, const char *name)
{
    return text_has_suffix(fqn, name) && (text_is(fqn, name) || fqn[strlen(fqn) - strlen(name) - 1] == '.');
}

bool is_usual_alias(const char *fqn)
{
    for (size_t i = 0; i < COUNT_OF(USUAL_TIES); i++)
        if (ends_in_name(fqn, USUAL_TIES[i].alias))
            return true;
    return false;
}

/* An optimizer that has groups shows what it leaves out: the second name of a tie is among that, whatever it is called.
 */
static bool may_be_alias(const struct model *model, const struct param *param, const struct param *owner)
{
    if (owner == param || !owner->weight || owner->weight->tied_to != NONE || !shape_equal(owner->shape, param->shape))
        return false;
    for (size_t i = 0; i < COUNT_OF(USUAL_TIES); i++)
        if (ends_in_name(param->fqn, USUAL_TIES[i].alias) && text_matches_any(owner->fqn, USUAL_TIES[i].owners))
            return true;
    return model->state_count && param->shape->ndim > 1 && owner->state_count;
}

const struct param *tie_owner(const struct model *model, const struct param *param)
{
    if (!param->weight || param->weight->tied_to != NONE)
        return param->weight ? model_param_at(model, param->weight->tied_to) : NULL;
    if (param_is_optimized(param))
        return NULL;
    model_each_param (owner, model)
        if (may_be_alias(model, param, owner) && tensors_agree(param->weight->tensor, owner->weight->tensor))
            return owner;
    return NULL;
}

static struct value config_of(const struct model *model)
{
    const struct entry *config = model_find(model->saved, "extra/config");
    return config ? config->value : (struct value){0};
}

bool config_unties(const struct model *model)
{
    struct value ties = value_get(config_of(model), "tie_word_embeddings");
    return value_is_set(ties) && !value_is_true(ties);
}

static const struct param *first_named(const struct model *model, const char *const *patterns)
{
    for (; *patterns; patterns++)
        model_each_param (param, model)
            if (param->weight && text_matches_any(param->fqn, (const char *const[]){*patterns, NULL}))
                return param;
    return NULL;
}

void implied_aliases(const struct model *model, struct arena *arena, aliases *found)
{
    const char *class = value_string(value_at(value_get(config_of(model), "architectures"), 0));
    for (size_t i = 0; class && !config_unties(model) && i < COUNT_OF(USUAL_TIES); i++) {
        const char *alias = USUAL_TIES[i].alias;
        bool is_there = first_named(model, (const char *const[]){arena_format(arena, "*%s", alias), NULL});
        vec_each (earlier, found)
            is_there |= text_is(earlier->fqn, alias);
        const struct param *owner = first_named(model, USUAL_TIES[i].owners);
        if (owner && !is_there && text_matches_any(class, (const char *const[]){USUAL_TIES[i].head, NULL}))
            vec_push(found, (struct alias){.fqn = alias, .owner = owner});
    }
}
