/* The facts of each family. tests/interop/pytorch/test_architectures.py compares every row with transformers. */
#include "model/families.h"

#include "base/text.h"

#define LIST(...) ((const char *const[]){__VA_ARGS__, NULL})

const char *const BASE_PREFIXES[] = {"model.", "transformer.", "bert.", NULL};
const char *const MODULE_PARAMS[] = {"", ".weight", ".bias", NULL};
/* clang-format off */
const char *const LORA_PARAMS[] = {
    ".weight", ".bias", ".base_layer.weight", ".base_layer.bias", ".lora_A.weight", ".lora_B.weight", ".lora_B.bias",
    ".lora_embedding_A", ".lora_embedding_B", ".lora_magnitude_vector", NULL,
};

#define DECODER(...) LIST("embed_tokens", __VA_ARGS__, "!norm", "lm_head", "score", "qa_outputs")
#define ATTENTION \
    "layers.#.self_attn.q_proj", "layers.#.self_attn.k_proj", "layers.#.self_attn.v_proj", "layers.#.self_attn.o_proj"
#define QK_NORMS "!layers.#.self_attn.q_norm", "!layers.#.self_attn.k_norm"
#define MLP "layers.#.mlp.gate_proj", "layers.#.mlp.up_proj", "layers.#.mlp.down_proj"
#define NORMS "!layers.#.input_layernorm", "!layers.#.post_attention_layernorm"
#define MLP_NORMS "!layers.#.pre_feedforward_layernorm", "!layers.#.post_feedforward_layernorm"
#define ROUTER "layers.#.mlp.gate"
#define BIASED_ROUTER ROUTER, "!layers.#.mlp.gate.e_score_correction_bias"
#define FUSED_EXPERTS "layers.#.mlp.experts.gate_up_proj", "layers.#.mlp.experts.down_proj"
#define SINGLE_EXPERTS \
    "layers.#.mlp.experts.#.gate_proj", "layers.#.mlp.experts.#.up_proj", "layers.#.mlp.experts.#.down_proj"
#define SHARED_EXPERTS \
    "layers.#.mlp.shared_experts.gate_proj", "layers.#.mlp.shared_experts.up_proj", \
    "layers.#.mlp.shared_experts.down_proj"
#define LATENT_ATTENTION \
    "layers.#.self_attn.q_proj", "layers.#.self_attn.q_a_proj", "!layers.#.self_attn.q_a_layernorm", \
    "layers.#.self_attn.q_b_proj", "layers.#.self_attn.kv_a_proj_with_mqa", "!layers.#.self_attn.kv_a_layernorm", \
    "layers.#.self_attn.kv_b_proj", "layers.#.self_attn.o_proj"
#define BERT_ATTENTION(at) \
    at ".self.query", at ".self.key", at ".self.value", at ".output.dense", "!" at ".output.LayerNorm"

static const struct name_pair DECODER_TIES[] = {{"lm_head.weight", "embed_tokens.weight"}, {0}};

const struct family FAMILIES[] = {
    {.model_type = "llama", .modules = DECODER(ATTENTION, MLP, NORMS), .ties = DECODER_TIES},
    {.model_type = "mistral", .modules = DECODER(ATTENTION, MLP, NORMS), .ties = DECODER_TIES},
    {.model_type = "granite", .modules = DECODER(ATTENTION, MLP, NORMS), .ties = DECODER_TIES},
    {.model_type = "qwen2", .modules = DECODER(ATTENTION, MLP, NORMS), .ties = DECODER_TIES},
    {.model_type = "qwen3", .modules = DECODER(ATTENTION, QK_NORMS, MLP, NORMS), .ties = DECODER_TIES},
    {.model_type = "smollm3", .modules = DECODER(ATTENTION, MLP, NORMS), .ties = DECODER_TIES, .tied_by_default = true},
    {.model_type = "gemma", .modules = DECODER(ATTENTION, MLP, NORMS), .ties = DECODER_TIES, .tied_by_default = true},
    {
        .model_type = "gemma2",
        .modules = DECODER(ATTENTION, MLP, NORMS, MLP_NORMS),
        .ties = DECODER_TIES,
        .tied_by_default = true,
    },
    {
        .model_type = "gemma3_text",
        .modules = DECODER(ATTENTION, QK_NORMS, MLP, NORMS, MLP_NORMS),
        .ties = DECODER_TIES,
        .tied_by_default = true,
    },
    {
        .model_type = "olmo2",
        .modules = DECODER(ATTENTION, QK_NORMS, MLP,
                           "!layers.#.post_attention_layernorm", "!layers.#.post_feedforward_layernorm"),
        .ties = DECODER_TIES,
    },
    {
        .model_type = "phi3",
        .modules = DECODER("layers.#.self_attn.o_proj", "layers.#.self_attn.qkv_proj",
                           "layers.#.mlp.gate_up_proj", "layers.#.mlp.down_proj", NORMS),
        .ties = DECODER_TIES,
    },
    {
        .model_type = "mixtral",
        .modules = DECODER(ATTENTION, ROUTER, FUSED_EXPERTS, NORMS),
        .unfused_modules = DECODER(ATTENTION, "layers.#.block_sparse_moe.gate",
                                   "layers.#.block_sparse_moe.experts.#.w1", "layers.#.block_sparse_moe.experts.#.w2",
                                   "layers.#.block_sparse_moe.experts.#.w3", NORMS),
        .experts = &(const struct expert_matrices){
            .gate = "w1", .up = "w3", .down = "w2", .saved_block = ".block_sparse_moe."},
        .ties = DECODER_TIES,
    },
    {
        .model_type = "qwen3_moe",
        .modules = DECODER(ATTENTION, QK_NORMS, FUSED_EXPERTS, ROUTER, MLP, NORMS),
        .unfused_modules = DECODER(ATTENTION, QK_NORMS, ROUTER, SINGLE_EXPERTS, MLP, NORMS),
        .experts = &(const struct expert_matrices){
            .gate = "gate_proj", .up = "up_proj", .down = "down_proj", .saved_block = ".mlp."},
        .ties = DECODER_TIES,
    },
    {
        .model_type = "deepseek_v3",
        .modules = DECODER(LATENT_ATTENTION, FUSED_EXPERTS, BIASED_ROUTER, SHARED_EXPERTS, MLP, NORMS),
        .unfused_modules = DECODER(LATENT_ATTENTION, SINGLE_EXPERTS, BIASED_ROUTER, SHARED_EXPERTS, MLP, NORMS),
        .experts = &(const struct expert_matrices){
            .gate = "gate_proj", .up = "up_proj", .down = "down_proj", .saved_block = ".mlp."},
        .ties = DECODER_TIES,
    },
    {
        .model_type = "gpt2",
        .modules = LIST("wte", "wpe",
                        "!h.#.ln_1", "h.#.attn.c_attn", "h.#.attn.c_proj", "!h.#.ln_2",
                        "h.#.crossattention.c_attn", "h.#.crossattention.q_attn", "h.#.crossattention.c_proj",
                        "!h.#.ln_cross_attn", "h.#.mlp.c_fc", "h.#.mlp.c_proj",
                        "!ln_f", "lm_head", "multiple_choice_head.summary", "score", "classifier", "qa_outputs"),
        .ties = (const struct name_pair[]){{"lm_head.weight", "wte.weight"}, {0}},
        .tied_by_default = true,
    },
    {
        .model_type = "bert",
        .modules = LIST("embeddings.word_embeddings", "embeddings.position_embeddings",
                        "embeddings.token_type_embeddings", "!embeddings.LayerNorm",
                        BERT_ATTENTION("encoder.layer.#.attention"), BERT_ATTENTION("encoder.layer.#.crossattention"),
                        "encoder.layer.#.intermediate.dense", "encoder.layer.#.output.dense",
                        "!encoder.layer.#.output.LayerNorm", "pooler.dense",
                        "cls.predictions", "cls.predictions.transform.dense", "!cls.predictions.transform.LayerNorm",
                        "cls.predictions.decoder", "cls.seq_relationship", "classifier", "qa_outputs"),
        .ties = (const struct name_pair[]){{"cls.predictions.decoder.weight", "embeddings.word_embeddings.weight"},
                                           {"cls.predictions.decoder.bias", "cls.predictions.bias"}, {0}},
        .tied_by_default = true,
    },
    {0},
};
/* clang-format on */

const struct family *family_of(const json_t *config)
{
    for (const struct family *family = FAMILIES; family->model_type; family++)
        if (text_is(family->model_type, json_get_text(config, "model_type")))
            return family;
    return NULL;
}
