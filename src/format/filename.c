#include "format/filename.h"

#include <ctype.h>

#include "base/checked.h"

enum { MOST_DIGITS = 6 };

static const char *const SUFFIXES[] = {".pth.tar", ".safetensors", ".pt",  ".pth", ".ckpt", ".chkpt",
                                       ".th",      ".bin",         ".tar", ".pkl", ".nemo"};
static const char *const SIDE_NAMES[] = {
    "*rng_state*",        "rng*",     "random_states*", "*scheduler*",  "training_args*",
    "extra_state*",       "*scaler*", "sampler*",       "*dataloader*", "dl_state*",
    "custom_checkpoint*", "meta.*",   "common.*",       "*.pkl",        NULL,
};
static const char *const OPTIMIZER_NAMES[] = {"*optim",    "*optim[!i]*",     "*optimi[sz]er*",  "opt",
                                              "opt[._-]*", "*[._-]opt[._-]*", "recipe_state.pt", NULL};
/* These are Meta's OPT models, which are named by their size: opt-125m, opt-6.7b. */
static const char *const OPT_MODELS[] = {"*opt[._-][0-9]*[0-9][mb]", "*opt[._-][0-9]*[0-9][mb][._-]*", NULL};
static const char *const MODEL_FOLDERS[] = {"model", "modeling", "weights", "pytorch_model*", NULL};
/* A number after one of these words is the rank of a matrix or a count of epochs, and numbers no file. */
static const char *const OTHER_COUNTS[] = {"lora?rank*", "epoch-*", NULL};

/* Where one folder has several of these, the first is the model. The order is that of the usual loaders. */
static const char *const USUAL_MODELS[] = {
    "model.safetensors",
    "model.safetensors.index.json",
    "model-*-of-*",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "pytorch_model-*",
    "*.index.json",
    "*.index.*.json",
    "shard-*",
    "adapter_model.*",
    "diffusion_pytorch_model.*",
    "model.pt",
    "model.pth",
    "model.bin",
    "pytorch_model_fsdp.bin",
    "pytorch_model_fsdp_0",
    "model_world_size_*",
    "model",
    "modeling",
};

enum part_role filename_role(const char *name)
{
    bool names_model = strcasestr(name, "model"), is_side = text_matches_any(name, SIDE_NAMES);
    if (text_matches_any(name, OPTIMIZER_NAMES) && (strcasestr(name, "optim") || !text_matches_any(name, OPT_MODELS)))
        return names_model ? PART_MAIN : PART_OPTIMIZER;
    return is_side && !names_model ? PART_SIDE : PART_MAIN;
}

int filename_priority(const char *name)
{
    for (size_t i = 0; i < COUNT_OF(USUAL_MODELS); i++)
        if (text_matches_any(name, (const char *[]){USUAL_MODELS[i], NULL}))
            return (int)i + 1;
    return PRIORITY_UNUSUAL;
}

bool filename_is_part_folder(const char *name)
{
    return filename_role(name) == PART_OPTIMIZER || text_matches_any(name, MODEL_FOLDERS);
}

size_t filename_stem_length(const char *name)
{
    size_t length = strlen(name);
    for (size_t i = 0; i < COUNT_OF(SUFFIXES); i++)
        if (text_has_suffix(name, SUFFIXES[i]) && length > strlen(SUFFIXES[i]))
            return length - strlen(SUFFIXES[i]);
    return length;
}

bool filename_has_data_suffix(const char *name)
{
    return name[filename_stem_length(name)] != '\0';
}

bool filename_number(const char *name, const char *before, const char *after, struct name_number *number)
{
    const size_t lead = strlen("epoch");
    for (const char *at = name; (at = strcasestr(at, before)); at++) {
        const char *first = at + strlen(before);
        size_t digits = strspn(first, "0123456789");
        bool inside_word = isalpha((unsigned char)*at) && at > name && isalpha((unsigned char)at[-1]);
        bool counts_other = (size_t)(at - name) >= lead && text_matches_any(at - lead, OTHER_COUNTS);
        if (!digits || digits > MOST_DIGITS || inside_word || counts_other || !text_after(first + digits, after))
            continue;
        *number = (struct name_number){.start = (size_t)(first - name),
                                       .end = (size_t)(first - name) + digits,
                                       .value = (int)strtol(first, NULL, 10),
                                       .padding = *first == '0' ? (int)digits : 0};
        return true;
    }
    return false;
}

const char *filename_stem_without(struct arena *arena, const char *name, size_t start, size_t end)
{
    size_t stem = filename_stem_length(name);
    end = min_u64(end, stem);
    while (start && strchr("._-", name[start - 1]))
        start--;
    const char *rest = arena_format(arena, "%.*s%.*s", (int)start, name, (int)(stem - end), name + end);
    return *rest ? rest : "ranks";
}
