/* Shared by the files of the ColossalAI reader. */
#pragma once

#include "format/unit.h"

#define COLOSSALAI "colossalai"

/* The format's place_tensor. */
bool colo_tensor_place(struct saved *saved, struct value state, const struct shape *local, struct shape *whole,
                       struct box *box);
