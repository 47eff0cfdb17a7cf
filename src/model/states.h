/* How an optimizer state's axes relate to its parameter's. */
#pragma once

#include "base/shape.h"

/* For an enum in a record of which there are many: it takes one byte. */
#define SMALL_ENUM __attribute__((packed))

enum SMALL_ENUM state_form {
    FORM_POINT,       /* the parameter's shape */
    FORM_SCALAR,      /* [] */
    FORM_ROWS,        /* [R] */
    FORM_ROWS_KEPT,   /* [R,1] */
    FORM_ROW_FACTOR,  /* [...,R,1] */
    FORM_COL_FACTOR,  /* [...,1,C] */
    FORM_ROW_DROPPED, /* [...,R] */
    FORM_COL_DROPPED, /* [...,C] */
    FORM_PER_SHARD,   /* one value, repeated for each shard of the parameter */
    FORM_UNKNOWN,
};

/* The form that a state of this name and shape has for this parameter. */
enum state_form state_form_of(const char *name, const struct shape *state, const struct shape *parameter);
/* Whether its name alone says what form it must have, so that a shape which fits none rules the parameter out. */
bool state_is_known(const char *name);

/* The shape of a state of this form. axes[a] gets the state's axis that runs along the parameter's axis a, or -1.
 * False if the parameter has too few axes. */
bool state_shape(enum state_form form, const struct shape *parameter, struct shape *shape, int8_t axes[MAX_AXES]);
