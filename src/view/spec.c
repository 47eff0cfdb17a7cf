#include "view/spec.h"

#include "base/checked.h"
#include "base/nearest.h"
#include "tensor/cast.h"

enum { MOST_TERMS = 4096, MOST_CUTS = 8 };

static int add_cut(struct spec *spec, enum cut_kind kind, int64_t axis, const char *value, struct error *err)
{
    int64_t parts;
    if (!text_to_count(value, &parts) || parts < 1)
        return fail(err, ENOENT, "needs a count of ranks, from 1 up");
    if (axis >= MAX_AXES)
        return fail(err, ENOENT, "is past the limit of %d axes", MAX_AXES);
    if (kind == CUT_FLAT && spec->mesh.count)
        return fail(err, ENOENT, "must be the first sharding term, since nothing can be cut after flattening");
    if (spec->mesh.count == MOST_CUTS || !checked_mul(max_i64(spec->ranks, 1), parts, &spec->ranks) ||
        spec->ranks > MAX_RANKS)
        return fail(err, ENOENT, "is past the limit of %d ranks and %d sharding terms in a view", MAX_RANKS, MOST_CUTS);
    vec_push(&spec->mesh, (struct mesh_cut){kind, (int)axis, parts});
    return 0;
}

static int parse_flat(struct spec *spec, char *value, struct error *err)
{
    return add_cut(spec, CUT_FLAT, 0, value, err);
}

static int parse_tp(struct spec *spec, char *value, struct error *err)
{
    return add_cut(spec, CUT_TENSOR_PARALLEL, 0, value, err);
}

static int parse_split(struct spec *spec, char *value, struct error *err)
{
    char *colon = strrchr(value, ':');
    int64_t axis;
    if (!colon || !text_to_count(colon + 1, &axis) || axis >= MAX_AXES)
        return fail(err, ENOENT, "must be split=GLOB:AXIS");
    *colon = '\0';
    vec_push(&spec->splits, (struct split){value, (int)axis});
    return 0;
}

static int parse_dtype(struct spec *spec, char *value, struct error *err)
{
    static const struct {
        const char *name;
        enum dtype dtype;
    } short_names[] = {{"bf16", DT_BFLOAT16}, {"fp16", DT_FLOAT16}, {"fp32", DT_FLOAT32}, {"fp64", DT_FLOAT64}};
    if (spec->dtype)
        return fail(err, ENOENT, "is a second dtype");
    spec->dtype = dtype_from_torch(text_after(value, "torch.") ? value + strlen("torch.") : value);
    for (size_t i = 0; i < COUNT_OF(short_names); i++)
        spec->dtype = text_is(value, short_names[i].name) ? short_names[i].dtype : spec->dtype;
    return cast_is_target(spec->dtype)
               ? 0
               : fail(err, ENOENT,
                      "needs a floating-point dtype: float64, float32, bfloat16, float16, float8_e4m3fn, float8_e5m2");
}

static int parse_weights(struct spec *spec, char *value, struct error *err)
{
    spec->masters = text_is(value, "master");
    return spec->masters ? 0 : fail(err, ENOENT, "must be weights=master");
}

static int parse_only(struct spec *spec, char *value, struct error *err)
{
    vec_push(&spec->only, value);
    return *value ? 0 : fail(err, ENOENT, "needs a glob");
}

static int parse_skip(struct spec *spec, char *value, struct error *err)
{
    vec_push(&spec->skip, value);
    return *value ? 0 : fail(err, ENOENT, "needs a glob");
}

static int parse_rename(struct spec *spec, char *value, struct error *err)
{
    char *colon = strchr(value, ':');
    if (!colon)
        return fail(err, ENOENT, "must be rename=FROM:TO");
    *colon = '\0';
    vec_push(&spec->renamings, (struct renaming){value, colon + 1});
    return 0;
}

static int parse_dim0(struct spec *spec, char *value, struct error *err)
{
    return add_cut(spec, CUT_AXIS, 0, value, err);
}

/* The terms so far see the checkpoint's own names, and those that follow see the new ones. */
static int parse_arch(struct spec *spec, char *value, struct error *err)
{
    if (spec->arch || !*value)
        return fail(err, ENOENT, spec->arch ? "is a second arch" : "needs an architecture, such as hf");
    struct spec *before = arena_new(&spec->arena, struct spec);
    *before = (struct spec){.dtype = spec->dtype,
                            .masters = spec->masters,
                            .only = spec->only,
                            .skip = spec->skip,
                            .renamings = spec->renamings};
    *spec = (struct spec){.mesh = spec->mesh,
                          .ranks = spec->ranks,
                          .saved = spec->saved,
                          .splits = spec->splits,
                          .arch = value,
                          .before_arch = before,
                          .arena = spec->arena};
    return 0;
}

static int parse_saved(struct spec *spec, char *value, struct error *err)
{
    spec->saved = true;
    return *value ? fail(err, ENOENT, "takes no value") : 0;
}

static const struct term TERMS[] = {
    {"dim0", "N", "cut axis 0 among N ranks, as DTensor does; dim1=N and so on cut other axes", parse_dim0},
    {"flat", "N", "flatten, pad and cut in N equal parts, as ZeRO-3 does", parse_flat},
    {"tp", "N", "cut among N tensor-parallel ranks, as the split terms say", parse_tp},
    {"split", "GLOB:AXIS", "the parameters that tp cuts, and on which axis", parse_split},
    {"dtype", "T", "cast floating-point weights and states, as to bfloat16 or float32", parse_dtype},
    {"weights", "master", "show each weight's fp32 master under model/", parse_weights},
    {"only", "GLOB", "keep just the paths that match", parse_only},
    {"skip", "GLOB", "drop the paths that match", parse_skip},
    {"rename", "FROM:TO", "replace a prefix of the names", parse_rename},
    {"arch", "NAME", "the names and layouts of hf, megatron, torchtitan or maxtext; layers only unstacks", parse_arch},
    {"saved", NULL, "the pieces that each rank wrote; it takes no other term", parse_saved},
};

const struct term *spec_term(size_t index)
{
    return index < COUNT_OF(TERMS) ? &TERMS[index] : NULL;
}

static char *trim(char *text)
{
    text += strspn(text, " \t");
    for (size_t length = strlen(text); length && strchr(" \t", text[length - 1]);)
        text[--length] = '\0';
    return text;
}

static int parse_term(struct spec *spec, char *value, struct error *err)
{
    const char *name = trim(strsep(&value, "="));
    struct nearest nearest = {name};
    int64_t axis;
    value = value ? trim(value) : arena_strdup(&spec->arena, "");
    if (text_scan(name, "dim#", &axis))
        return add_cut(spec, CUT_AXIS, axis, value, err);
    for (size_t i = 0; i < COUNT_OF(TERMS); i++) {
        if (text_is(name, TERMS[i].name))
            return TERMS[i].parse(spec, value, err);
        nearest_consider(&nearest, TERMS[i].name);
    }
    if (nearest.best)
        return fail(err, ENOENT, "is not known; the nearest is %s", nearest.best);
    error_set(err, ENOENT, "is not known; the terms are");
    for (size_t i = 0; i < COUNT_OF(TERMS); i++)
        error_append(err, " %s,", TERMS[i].name);
    error_append(err, " and `ckptfs help views` describes them");
    return -1;
}

static int check_whole(const struct spec *spec, size_t terms, struct error *err)
{
    size_t parallel = 0;
    vec_each (cut, &spec->mesh)
        parallel += cut->kind == CUT_TENSOR_PARALLEL;
    if (terms == 0)
        return fail(err, ENOENT, "it has no term");
    if (spec->saved && terms > 1)
        return fail(err, ENOENT, "'saved' shows what was stored, and takes no other term");
    if (parallel > 1)
        return fail(err, ENOENT, "it has two tp terms");
    if ((parallel > 0) != (spec->splits.count > 0))
        return fail(err, ENOENT,
                    "tp=N and split=GLOB:AXIS need each other: the one gives the ranks, the other what is cut");
    return 0;
}

int spec_parse(struct spec *spec, const char *text, const char *separators, struct error *err)
{
    *spec = (struct spec){0};
    bool in_file = strchr(separators, '\n');
    size_t terms = 0;
    for (char *rest = arena_strdup(&spec->arena, text), *term; (term = strsep(&rest, separators));) {
        term = trim(term);
        if (in_file && (!*term || *term == '#'))
            continue;
        if (++terms > MOST_TERMS || strlen(term) > MAX_KEY_BYTES)
            return fail(err, ENOENT, "it is past the limit of %d terms of %d bytes", MOST_TERMS, MAX_KEY_BYTES);
        if (parse_term(spec, arena_strdup(&spec->arena, term), err) < 0)
            return fail(err, ENOENT, "the term '%s' %s", term, arena_strdup(&spec->arena, err->text));
    }
    return check_whole(spec, terms, err);
}

void spec_free(struct spec *spec)
{
    if (spec->before_arch)
        spec_free(spec->before_arch);
    vec_free(&spec->mesh);
    vec_free(&spec->splits);
    vec_free(&spec->only);
    vec_free(&spec->skip);
    vec_free(&spec->renamings);
    arena_free(&spec->arena);
}

bool spec_keeps_values(const struct spec *spec)
{
    return !spec->dtype && !spec->masters && !spec->renamings.count && !spec->arch;
}

bool spec_is_empty(const struct spec *spec)
{
    return spec_keeps_values(spec) && !spec->ranks && !spec->only.count && !spec->skip.count;
}
