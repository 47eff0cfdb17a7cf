/* A mapping file, parsed. It relates the names and layouts of one architecture, its *own*, to those that Hugging Face
 * saves, and is read in both directions. docs/mappings.md describes the language. */
#pragma once

#include "base/embedded.h"
#include "base/json.h"
#include "base/limits.h"
#include "base/text.h"

enum { MOST_PARTS = 8 };

/* Stands in a pattern for all the axes that it does not name. */
#define OTHER_AXES "..."

/* A length in a pattern. Its terms are numbers or names, and there are several where the tensor is cut into parts. */
struct factor {
    const char *terms[MOST_PARTS];
    size_t count;
    int axis; /* of the pattern; the factors in one pair of parentheses share theirs */
};

struct pattern {
    struct factor *factors;
    size_t count; /* 0 if none was written */
};

/* Where a statement stands, and for which models it counts. */
struct scope {
    const char *place;     /* as "file:line" */
    const char **families; /* a NULL-ended list, or NULL for all */
    const char *option;    /* a key that must be true in config.json, or NULL */
    const char *choice;    /* If this is set, that key must have this text instead. */
};

struct side {
    const char *name;
    struct pattern pattern;
};

/* If the own side has a pattern, so has each part. A term of the cut that has no part is padding. */
struct rule {
    struct scope scope;
    struct side own, *parts;
    size_t count;
    const char *witness; /* on the way back, the rule counts only if the model has this name too; or NULL */
};

struct stack {
    struct scope scope;
    const char *numbered, *stacked; /* as "layers.{layer}" and "layers" */
    int axis;
};

/* A statement about one name, with the words that follow that name or its `=`. */
struct fact {
    struct scope scope;
    const char *name;
    const char **words; /* a NULL-ended list */
};

typedef VEC(struct fact) facts;

struct mapping {
    const char *file, *arch;
    strings families;
    VEC(struct rule) rules;
    VEC(struct stack) stacks;
    facts sizes, requirements, dropped, expected;
    facts scales;      /* The words of each are a number, or "sqrt" and a size. */
    bool keeps_others; /* a name that no rule has is the same on both sides */
    bool ties_twice;   /* a tied output layer is stored beside the embedding */
    struct arena arena;
};

extern const struct embedded BUILT_IN_MAPPINGS[];

/* The text is copied. The error names the line, and the mapping needs freeing even then. */
int mapping_parse(struct mapping *mapping, const struct embedded *file, struct error *err);
void mapping_free(struct mapping *mapping);

/* Whether the mapping, or one of its statements, counts for the model of this config.json. Without a config, all do. */
bool mapping_has_family(const struct mapping *mapping, const json_t *config);
bool scope_holds(const struct scope *scope, const json_t *config);
