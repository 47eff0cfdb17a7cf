/* A table of text cells, written as TSV, aligned for a terminal, or as JSON. */
#pragma once

#include "base/text.h"

struct column {
    const char *name;
    enum {
        COLUMN_TEXT,
        COLUMN_NUMBER, /* An empty cell is null in JSON, and so is one that is not finite. */
        COLUMN_LIST,   /* A cell is a list such as [4,8]. */
    } type;
};

enum table_style { TABLE_TSV, TABLE_ALIGNED, TABLE_JSON };

/* Set the columns, and zero the rest. Cells are added row by row. */
struct table {
    const struct column *columns;
    size_t width;
    strings cells;
    size_t drained;     /* How many cells table_drain() has written. */
    struct buffer cell; /* The one that is being made. */
    struct arena arena;
};

/* Control characters, and the bytes of `also`, are percent-encoded. NULL is an empty cell. */
void table_text(struct table *table, const char *text, const char *also);
void table_int(struct table *table, int64_t number);
/* A list, such as [4,8]. */
void table_ints(struct table *table, const int64_t *numbers, int count);
/* A negative number is an empty cell. */
void table_index(struct table *table, int64_t number);
void table_real(struct table *table, double number);
void table_write(const struct table *table, enum table_style style, struct buffer *out);
/* Writes the rows so far as TSV or JSON, and forgets them. table_write() then gives the rest of the same table. */
void table_drain(struct table *table, enum table_style style, struct buffer *out);
void table_free(struct table *table);
