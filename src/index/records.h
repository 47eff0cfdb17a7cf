/* The records of a model as the index keeps them. This header is private to src/index.
 *
 * A row of SQL for each record would make opening slow, so each kind of record is one compressed run of numbers, called
 * a section. A number stands for a text by its place in the section of texts, which has each text once and is used as
 * it lies, and for a value by its ref in a section that is a heap. */
#pragma once

#include "base/database.h"
#include "codec/pickle_copy.h"
#include "model/model.h"

enum section {
    SECTION_PROVENANCE,
    SECTION_OPTIMIZERS,
    SECTION_KEYS,
    SECTION_GROUPS,
    SECTION_PARAMS,
    SECTION_DETAILS,
    SECTION_ENTRIES,
    SECTION_TENSORS, /* This one and those after it have no table of fields. */
    SECTION_TEXTS,
    SECTION_VALUES,
    SECTION_KEY_VALUES, /* The flat keys have a heap of their own, since they are unpacked only if they are needed. */
    SECTION_COUNT,
};

enum { MOST_FIELDS = 32 };

/* Changes whenever a table of fields does. */
uint64_t records_layout(void);

/* Texts are borrowed until the writer has been stored. */
struct record_writer {
    struct buffer sections[SECTION_COUNT];
    size_t counts[SECTION_COUNT];
    int64_t last[SECTION_COUNT][MOST_FIELDS]; /* The numbers of the record before. */
    struct map text_places;
    struct copier values, key_values;
};

void record_writer_init(struct record_writer *writer);
/* `tensor_id` is what a field that holds a tensor gets. */
void record_write(struct record_writer *writer, enum section section, const void *record, int64_t tensor_id);
/* Writes all of a tensor but its pieces, for which the checksum stands. Ids count from 1, in this order. */
void record_write_tensor(struct record_writer *writer, const struct tensor *tensor, uint64_t checksum);
/* Fills the table `sections`, and frees the writer. */
void record_writer_store(struct record_writer *writer, struct database *db);

/* A section as it is stored. */
struct packed_section {
    struct buffer bytes;
    size_t count; /* of its records */
};

/* A tensor whose pieces are loaded on demand. */
struct stored_tensor {
    struct tensor tensor; /* This comes first, so that a pointer to it leads to the rest. */
    uint64_t checksum;    /* of the text of its pieces */
};

/* What the numbers in records stand for. */
struct record_targets {
    const char *texts;
    const struct pickle *values;
    struct stored_tensor *tensors;
    const struct fileset *files;
};

/* The sections must have passed the index's checksum. The caller frees the pointers that these return. */
size_t section_length(const struct packed_section *packed);
/* `bytes` must have room for section_length() of them. */
void section_unpack(const struct packed_section *packed, char *bytes);
struct pickle *section_heap(const struct packed_section *packed) NEVER_NULL;
/* Fills an array of zeros from the unpacked section of tensors. */
void tensors_read(const char *bytes, const char *texts, struct piece_loader *loader, struct stored_tensor *tensors,
                  size_t count);
/* An array of the section's records, in which the fields that are not kept are zero. It only points at the
 * targets, which need not have been filled yet. */
void *section_records(enum section section, const struct packed_section *packed,
                      const struct record_targets *targets) NEVER_NULL;
