/* Works out the options of `ckptfs edit` as surgeries. All judgement is here: what a name means, which names are one
 * weight, where a new parameter goes, and which keys of config.json follow. */
#pragma once

#include "model/surgery.h"

struct edit_request {
    const char *option, *argument; /* such as "--drop-layer" and "3" */
};

typedef VEC(struct edit_request) edit_requests;

/* One line of what a plan does. */
struct planned_change {
    const struct edit_request *request;
    const char *path, *text;
};

/* Set the first two, and zero the rest. */
struct edit_plan {
    const char *hf_assets; /* the folder whose config.json is edited if the checkpoint has none, or NULL */
    bool inexact;

    VEC(struct surgery) surgeries; /* An option that changes nothing has none. */
    VEC(struct planned_change) changes;
    strings notes; /* what the user has yet to do, or should know */
    struct arena arena;
};

/* Plans each request on the model that those before it give. It reads tensors and the files of --set, and writes
 * nothing. The plan borrows the requests, and must be freed even after a failure. */
int edit_plan_make(struct edit_plan *plan, const struct model *model, const edit_requests *requests, struct error *err);
void edit_plan_free(struct edit_plan *plan);

/* If a rate was written to the groups and the run has a scheduler, says what will become of it; otherwise NULL. */
const char *written_rate_warning(const struct model *model);
