/* The optimizers that ckptfs can prime: their states, the values that those start with, and how each is recognised. */
#pragma once

#include "base/json.h"
#include "codec/pickle.h"
#include "model/states.h"

enum state_type {
    TYPE_PARAMETER, /* that of the tensor being optimized */
    TYPE_FLOAT32,
    TYPE_INT64,
    TYPE_NUMBER, /* a Python int */
};

struct state_rule {
    const char *name;
    enum state_form form;
    enum state_type type;
    double initial;
    const char *initial_option; /* the group's option that gives the initial value instead */
    bool of_constructor;        /* That option counts as the constructor got it, and not as the group has it. */
    const char *only_if;        /* an option that must be true or not zero */
    int axes;                   /* 2: only for parameters of at least two axes; 1: only for the others */
    const char *inexact_if;     /* an option under which no tensor resumes exactly */
    bool optional;              /* only where siblings have it */
};

enum { MOST_RULES = 6 };

struct optimizer_kind {
    const char *name;
    const char *has, *lacks; /* group options that tell it from the others, separated by spaces */
    const char *defaults;    /* a group of it, as JSON with single quotes; NULL where groups are not saved */
    struct state_rule states[MOST_RULES + 1]; /* up to the first without a name */
    bool fused;                               /* FBGEMM's: a state's name starts with that of the table */
    const char *refusal;
};

extern const struct optimizer_kind OPTIMIZERS[];
extern const size_t OPTIMIZER_COUNT;

/* Ignores letter case, '-' and '_'. Fails with the list of names. */
const struct optimizer_kind *optimizer_named(const char *name, struct error *err);
bool optimizer_fits_group(const struct optimizer_kind *kind, struct value group);
/* Takes a state's name with or without a table's before it. NULL if it has no such state. */
const struct state_rule *optimizer_rule(const struct optimizer_kind *kind, const char *state);
/* Whether every parameter of so many axes has this state, whatever the options. Some optimizers keep `step` elsewhere.
 */
bool rule_is_required(const struct state_rule *rule, int ndim);
/* The options that torch gives a group of it, as JSON that the caller owns; NULL where groups are not saved. */
json_t *optimizer_defaults(const struct optimizer_kind *kind);
bool group_has_option(struct value group, const char *name);
/* Whether the option is true, or a number that is not zero. */
bool option_is_on(struct value group, const char *name);
