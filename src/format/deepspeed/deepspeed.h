/* Shared by the files of the DeepSpeed reader.
 *
 * Each model-parallel rank is a whole checkpoint of its own local tensors: a slice. The reader builds the usual tree
 * (model/<fqn>, optimizer/state/<fqn>/<state>) for each tensor-parallel rank, with pipeline stages side by side, and
 * then joins those trees. What cannot be joined stays in its rank's tree, which shows under extra/. */
#pragma once

#include "format/unfold.h"
#include "format/unit.h"
#include "tensor/resolve.h"

struct ds_parameter {
    const char *name;
    struct shape shape;
    int64_t padding; /* elements between it and the next */
};

/* The stretch of one rank's partition that holds some or all of a parameter. */
struct ds_fragment {
    const char *name;
    int64_t start, count;
};

/* One rank's value of one state of a buffer. */
struct ds_flat {
    const char *state;
    int rank;
    struct file *file;
    struct array array;
    struct value value; /* in place of the array, for what is no tensor */
};

/* Parameters that lie end to end: a group at stages 1 and 2, a sub-group or one frozen parameter at stage 3. */
struct ds_buffer {
    VEC(struct ds_parameter) parameters;
    VEC(struct ds_flat) flats;
    VEC(struct ds_fragment) fragments; /* of all ranks; kept only where no file lists the parameters */
    int64_t group;                     /* of the optimizer; -1 if unknown */
    int64_t partitions;
    bool of_experts;
};

typedef VEC(struct ds_buffer) ds_buffers;

struct ds_slice {
    struct part *part; /* the tree of its tensor-parallel rank */
    int number;
    ds_buffers buffers, frozen;
    bool has_model;
    int64_t ranks; /* data-parallel */
};

struct ds {
    struct saved *saved;
    const struct listing *listing;
    struct part *main, *model_rest, *optimizer_rest, *by_rank;
    struct ds_slice *slices;
    int slice_count, tp_degree;
    const char *optimizer_prefix; /* "bf16_" or ""; NULL without ZeRO files */
    bool stage3, universal, offloaded, has_layers, has_experts, auto_ep;
    bool experts_last; /* an expert's partitions are on neighbouring ranks, which is not the default */
    bool round_robin;  /* The parameters of a group were dealt out among the ranks. */
    struct map present, buffer_names, grouped;
    json_t *ties;        /* {second name: stored name} */
    struct value groups; /* a list of the options of each, in saved->values */
    json_t *tp_info, *expert_counts;
};

enum ds_file_kind { DS_MODEL, DS_RANK_MODEL, DS_OPTIMIZER, DS_LAYER, DS_EXPERT, DS_EXPERT_OPTIMIZER, DS_OTHER };

struct ds_name {
    enum ds_file_kind kind;
    int rank, slice, layer; /* data-parallel rank; model-parallel rank (of a layer file: tensor-parallel) */
    bool bf16;
};

enum { MOST_SLICES = 4096 };

bool deepspeed_is_tag(struct fileset *files, const char *folder);
/* Whether every file that a save should have is there. */
bool deepspeed_is_complete(struct fileset *files, const char *folder);
int read_deepspeed(struct saved *saved, const struct unit *unit, struct error *err);

struct ds_name ds_parse_name(const char *name);
bool ds_is_universal(struct fileset *files, const struct listing *listing);
void ds_note_file(struct ds *ds, const char *name, struct ds_name parsed);
/* The file that was noted, or else the missing one under the name that it should have. */
struct file *ds_file(struct ds *ds, enum ds_file_kind kind, int rank, int slice);
/* Fails, and condemns the file, if it was saved under the name of another rank's. */
int ds_check_identity(const struct unfolder *unfolder, struct error *err);
int ds_global_rank(const struct ds *ds, const struct ds_slice *slice, int rank);

struct item *ds_model(struct ds *ds, struct part *part);
struct item *ds_states(struct ds *ds, struct part *part);
/* Adds the pieces of a derived tensor to one that the index will keep. Fails past the limit on pieces. */
int ds_store(struct ds *ds, struct tensor *stored, struct tensor *derived, const struct destination *destination,
             struct error *err);
struct ds_buffer *ds_buffer_at(ds_buffers *buffers, size_t index);
int ds_read_shapes(struct ds *ds, ds_buffers *buffers, struct value shapes, struct unfolder *unfolder,
                   struct error *err);
/* Notes the options of a ds_config that move parameters within the buffers. */
void ds_read_config(struct ds *ds, struct value config);
int ds_read_fragments(struct ds *ds, struct ds_slice *slice, struct value mappings, struct unfolder *unfolder,
                      struct error *err);
/* Gives their parameters to the buffers that have fragments, once the weights are settled. */
void ds_list_by_fragments(struct ds *ds, struct ds_slice *slice);
int ds_add_flat(struct ds *ds, struct ds_buffer *buffer, const char *state, int rank, struct value value,
                struct unfolder *unfolder, struct error *err);
/* One rank's masters, and the state dict of the optimizer that steps them. */
int ds_read_partitions(struct ds *ds, struct ds_slice *slice, int rank, struct value masters, struct value inner,
                       struct unfolder *unfolder, struct error *err);
/* Keeps the options of the groups, and notes which buffers are in each. */
int ds_read_groups(struct ds *ds, struct ds_slice *slice, struct value groups, struct unfolder *unfolder,
                   struct error *err);
void ds_add_to_group(struct ds *ds, int64_t group, const char *name);

/* The steps, in order. */
int ds_read_models(struct ds *ds, struct error *err);
int ds_read_optimizers(struct ds *ds, struct error *err);
int ds_cut_buffers(struct ds *ds, struct error *err);
int ds_join_ranks(struct ds *ds, struct error *err);
void ds_note_cuts(struct ds *ds);
int ds_read_universal(struct ds *ds, struct error *err);
