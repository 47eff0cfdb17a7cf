/* The families of transformers models that are known. This header is private to src/model. */
#pragma once

#include "base/json.h"

struct name_pair {
    const char *from, *to;
};

/* How the experts' matrices are saved, as "<layer>.experts.<number>.<matrix>.weight". They are trained as
 * "<layer>.experts.gate_up_proj" and "<layer>.experts.down_proj", with the experts along the first axis. */
struct expert_matrices {
    const char *gate, *up, *down;
    const char *saved_block; /* What stands for ".mlp." in saved names. */
};

struct family {
    const char *model_type;
    /* The modules in the order of named_parameters(), without the prefix of the base model. '#' stands for a number,
     * and a leading '!' marks a module that the Trainer does not decay. The list ends in NULL. */
    const char *const *modules;
    const char *const *unfused_modules;    /* The same for releases that train each expert by itself, or NULL. */
    const struct expert_matrices *experts; /* NULL for a dense model. */
    const struct name_pair *ties;          /* From the later name to the first. The list ends in an empty pair. */
    bool tied_by_default;
};

/* The releases, as 1000 * major + minor, against which the families have been checked. */
enum {
    OLDEST_TRANSFORMERS = 4053,
    FIRST_FUSING_TRANSFORMERS = 5000,
    NEWEST_TRANSFORMERS = 5027,
    NEWEST_PEFT = 22,
};

/* The last has no model_type. */
extern const struct family FAMILIES[];
/* These lists end in NULL. One of the first may lead a name. The second are what follows a module's name, in order. */
extern const char *const BASE_PREFIXES[], *const MODULE_PARAMS[], *const LORA_PARAMS[];

/* NULL if it is unknown. */
const struct family *family_of(const json_t *config);
