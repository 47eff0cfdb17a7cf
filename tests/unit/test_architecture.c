/* The order of a family's names, and its experts' two forms. tests/interop checks the facts against transformers. */
#include "check.h"
#include "model/architecture.h"
#include "tensor/derive.h"
#include "tensor/region.h"

static json_t *config_of(const char *type)
{
    return json_pack("{s:s}", "model_type", type);
}

/* Gives each name's rank, with a '!' if it is not decayed, or the error. The text lasts until the next call. */
static const char *order_of(const char *type, const char *adapter_type, const char **names, size_t count)
{
    static char text[64];
    struct param_place places[8];
    json_t *config = config_of(type), *adapter = adapter_type ? json_pack("{s:s}", "peft_type", adapter_type) : NULL;
    int rc = architecture_order(config, adapter, &(strings){names, count}, places, &last_error), length = 0;
    for (size_t i = 0; rc == 0 && i < count; i++)
        length += sprintf(text + length, "%s%zu%s", i ? " " : "", places[i].rank, places[i].decays ? "" : "!");
    json_decref(config);
    json_decref(adapter);
    return rc < 0 ? last_error.text : text;
}

#define ORDER(type, adapter, ...) \
    order_of(type, adapter, (const char *[]){__VA_ARGS__}, COUNT_OF(((const char *[]){__VA_ARGS__})))

static void orders_layers_by_number(void)
{
    CHECK_TEXT(ORDER("llama", NULL, "lm_head.weight", "model.layers.10.self_attn.q_proj.weight",
                     "model.layers.9.input_layernorm.weight", "model.layers.9.mlp.up_proj.bias", "model.norm.weight"),
               "4 2 1! 0! 3!");
}

static void either_name_of_a_tie_comes_first(void)
{
    CHECK_TEXT(ORDER("gpt2", NULL, "transformer.ln_f.weight", "lm_head.weight"), "1! 0");
    CHECK_TEXT(ORDER("gpt2", NULL, "transformer.ln_f.weight", "lm_head.weight", "transformer.wte.weight"), "1! 2 0");
}

static void takes_both_spellings_of_an_adapter(void)
{
    CHECK_TEXT(ORDER("llama", "LORA", "base_model.model.score.modules_to_save.default.weight",
                     "base_model.model.model.layers.0.self_attn.k_proj.lora_A.weight",
                     "base_model.model.model.layers.0.self_attn.q_proj.lora_B.default.weight"),
               "2 1 0");
}

static void refuses_what_it_does_not_know(void)
{
    CHECK(strstr(ORDER("xglm", NULL, "lm_head.weight"), "'xglm' model is not known"));
    CHECK(strstr(ORDER("llama", "IA3", "lm_head.weight"), "not for 'IA3'"));
    CHECK(strstr(ORDER("llama", NULL, "model.layers.0.self_attn.q_norm.weight"), "has no parameter model.layers.0."));
    CHECK(strstr(ORDER("llama", NULL, "model.norm.weight", "norm.weight"), "are one parameter"));
}

static void experts_go_there_and_back(void)
{
    static const char *const matrices[] = {"w1", "w3", "w2"};
    struct arena arena = {0};
    named_tensors saved = {0}, trained = {0}, back = {0};
    json_t *config = config_of("mixtral");
    for (int8_t i = 0; i < 6; i++)
        vec_push(&saved, (struct named_tensor){
                             arena_format(&arena, "l.block_sparse_moe.experts.%d.%s.weight", i / 3, matrices[i % 3]),
                             tensor_constant(&arena, DT_INT8, &(struct shape){2, {1, 2}}, &i)});
    CHECK_OK(architecture_to_trained(config, &saved, &arena, &trained, &last_error));
    CHECK_INT(trained.count, 2);
    CHECK_TEXT(trained.at[0].name, "l.mlp.experts.gate_up_proj");
    CHECK_TEXT(shape_text(&trained.at[0].tensor->shape).text, "[2,2,2]");
    int8_t got[8];
    struct region region = region_whole(trained.at[0].tensor);
    CHECK_OK(region_read(&region, DT_INT8, 0, sizeof got, got, &last_error));
    CHECK_BYTES(got, "\0\0\1\1\3\3\4\4", sizeof got);

    CHECK_OK(architecture_to_saved(config, &trained, &arena, &back, &last_error));
    CHECK_INT(back.count, saved.count);
    vec_each (matrix, &back) {
        region = region_whole(matrix->tensor);
        CHECK_OK(region_read(&region, DT_INT8, 0, 2, got, &last_error));
        CHECK_TEXT(matrix->name, saved.at[got[1]].name);
        CHECK_TEXT(shape_text(&matrix->tensor->shape).text, "[1,2]");
    }
    saved.count--;
    CHECK(architecture_to_trained(config, &saved, &arena, &trained, &last_error) < 0);
    CHECK(strstr(last_error.text, "experts.1.w2.weight is absent"));
    json_decref(config);
    vec_free(&saved);
    vec_free(&trained);
    vec_free(&back);
    arena_free(&arena);
}

const struct test TESTS[] = {
    TEST(orders_layers_by_number),
    TEST(either_name_of_a_tie_comes_first),
    TEST(takes_both_spellings_of_an_adapter),
    TEST(refuses_what_it_does_not_know),
    TEST(experts_go_there_and_back),
    {0},
};
