/* DeepSpeed's MoE layer names the parameters of its experts <layer>.deepspeed_experts.<number>.<rest>. */
#pragma once

#include <stdint.h>

#include "base/arena.h"

/* Returns where the number starts, or NULL if the name is no expert's. The number is below a million. */
const char *expert_number(const char *name, int64_t *number);
/* The name of the same parameter in another expert of the layer. `name` must be an expert's. */
const char *expert_renumbered(struct arena *arena, const char *name, int64_t number);
