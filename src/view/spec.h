/* A view's spec: terms joined by commas, or one a line in a file. */
#pragma once

#include "mapping/arch.h"
#include "model/edit.h"

enum cut_kind { CUT_AXIS, CUT_FLAT, CUT_TENSOR_PARALLEL };

struct mesh_cut {
    enum cut_kind kind;
    int axis;
    int64_t parts;
};

struct split {
    const char *glob;
    int axis;
};

/* All zeros is the spec of the checkpoint as it is. */
struct spec {
    VEC(struct mesh_cut) mesh; /* ranks are in row-major order over it, and the last is cut first */
    int64_t ranks;             /* 0 without a sharding term */
    bool saved;
    VEC(struct split) splits;
    enum dtype dtype;
    bool masters, trusts_masters; /* the second comes from --inexact, and is no term */
    strings only, skip;
    VEC(struct renaming) renamings;
    const char *arch;                        /* or NULL */
    struct spec *before_arch;                /* the terms that stand before it and change the model */
    const struct arch_options *arch_options; /* they come from the settings, and are no term */
    struct arena arena;
};

/* A row of the table from which terms are parsed, described in `ckptfs help views`, and completed. */
struct term {
    const char *name;
    const char *value; /* What the help calls it: in capitals, unless it is the only one. NULL if there is none. */
    const char *help;
    int (*parse)(struct spec *spec, char *value, struct error *err);
};

/* NULL past the last. */
const struct term *spec_term(size_t index);

/* `separators` is "," or "\r\n". The spec needs freeing even on failure. */
int spec_parse(struct spec *spec, const char *text, const char *separators, struct error *err);
void spec_free(struct spec *spec);

/* Whether it changes no name and no value, so that a write through it means what it says. */
bool spec_keeps_values(const struct spec *spec);
bool spec_is_empty(const struct spec *spec);
