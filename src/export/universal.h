/* Shared by the files that plan DeepSpeed's universal checkpoint:
 *
 *   latest_universal                        the tag
 *   <tag>/mp_rank_00_model_states.pt        counters, and what is not trained; stage 3 looks for the next name instead
 *   <tag>/zero_pp_rank_0_mp_rank_00_model_states.pt
 *   <tag>/zero/optimizer_state.pt           the groups' options, and for stage 3 the one step
 *   <tag>/zero/<fqn>/<state>.pt             {param: float32 tensor, and how to cut it}; step.pt is the bare value
 *
 * DeepSpeed unpickles all of these freely. */
#pragma once

#include "export/exporter.h"

/* The one step that DeepSpeed keeps for several parameters, which is the highest of theirs. */
struct shared_step {
    const struct entry *entry; /* NULL if none of them has a step */
    double count;
    bool is_fresh; /* All were primed, and have never been stepped. */
};

struct universal {
    const char *tag;
    param_list trained;         /* in the optimizer's order */
    struct shared_step *steps;  /* for each group, and last for the parameters that are in none */
    struct shared_step highest; /* of them all */
    int64_t global_steps;
    bool has_stage3_files;
};

const char *universal_path(struct export *export, const char *name);
/* The parameter's place in `steps`. */
size_t universal_group(const struct model *model, const struct param *param);

/* universal_optimizer.c */
void universal_share_steps(struct export *export);
/* The step to write for a parameter that has one. */
const struct entry *universal_step_for(const struct export *export, const struct param *param);
void universal_write_step(struct torch_writer *writer, const struct export *export, const struct entry *step);
void universal_add_summary(struct export *export);

/* universal_engine.c */
int64_t universal_count_steps(const struct export *export);
/* `module` is the dict of the buffers and frozen weights. */
void universal_add_model_states(struct export *export, struct value module);
