/* Checkpoints whose model lies in sub-folders. Each sub-folder is read by the format that it is in.
 *
 *   a diffusers pipeline     model_index.json, unet/, vae/, text_encoder/, ...
 *   diffusers in training    optimizer.bin, unet/, unet_ema/, ...
 *   PEFT's named adapters    optimizer.pt, <adapter>/adapter_config.json, ...
 *   Accelerate with FSDP     pytorch_model_fsdp_0/, optimizer_0/, and perhaps a merged model.safetensors
 *   verl                     actor/, critic/, data.pt */
#include "format/table.h"

/* The network that a pipeline is named for, and that is trained, is the model. */
static const char *const DENOISERS[] = {"unet", "transformer", "prior", "controlnet", NULL};
/* A trainer may have left earlier saves beside the components. */
static const char *const STEP_NAMES[] = {"*checkpoint*", "*ckpt*", "*epoch*", "*step*", "iter*", "[0-9]*",
                                         "best*",        "last*",  "latest*", "final*", ".*",    NULL};

/* It does not list the folder, which would make it a part of the checkpoint that an index must watch. */
static bool has_file(struct fileset *files, const char *folder, const char *name)
{
    struct stat status;
    return lstat(arena_format(&files->arena, "%s/%s/%s", files->root, folder, name), &status) == 0;
}

static bool is_pipeline(struct scan *scan, bool has_lone_optimizer)
{
    if (scan_find(scan, "model_index.json"))
        return true;
    vec_each (folder, &scan->listing->folders)
        if (text_matches_any(*folder, DENOISERS) &&
            (has_lone_optimizer || has_file(scan->files, *folder, "diffusion_pytorch_model.safetensors") ||
             has_file(scan->files, *folder, "diffusion_pytorch_model.bin")))
            return true;
    return false;
}

static void add_model_folder(struct scan *scan, const char *folder, bool is_the_model)
{
    size_t first = scan->found->count;
    units_find_part(scan->files, folder, scan->found);
    /* The likeliest model within each folder stays so, and the chosen folder's goes before all others. */
    for (size_t i = first; is_the_model && i < scan->found->count; i++)
        scan->found->at[i].priority -= 2 * PRIORITY_UNUSUAL;
}

static void add_components(struct scan *scan)
{
    bool has_lone_optimizer =
        units_count_role(scan->found, PART_OPTIMIZER) && !units_count_role(scan->found, PART_MAIN);
    bool of_pipeline = is_pipeline(scan, has_lone_optimizer);
    if (!of_pipeline && !has_lone_optimizer)
        return;
    vec_each (folder, &scan->listing->folders) {
        bool is_denoiser = text_matches_any(*folder, DENOISERS);
        if (name_is_temporary(*folder) || text_matches_any(*folder, STEP_NAMES))
            continue;
        if (is_denoiser || has_file(scan->files, *folder, "adapter_config.json") ||
            (of_pipeline && has_file(scan->files, *folder, "config.json")))
            add_model_folder(scan, *folder, is_denoiser);
    }
}

/* Accelerate resumes from the shards, so they are the model that goes with the optimizer, and a merged file is a copy.
 */
static void add_shards_beside_merged(struct scan *scan)
{
    static const char shards[] = "pytorch_model_fsdp_0";
    if (!has_file(scan->files, shards, ".metadata") || !has_file(scan->files, "optimizer_0", ".metadata"))
        return;
    vec_each (folder, &scan->listing->folders)
        if (text_after(*folder, "pytorch_model_fsdp_") && !name_is_temporary(*folder))
            add_model_folder(scan, *folder, text_is(*folder, shards));
}

/* verl's actor/ and critic/ are each a checkpoint. data.pt beside them is the state of the data loader, and not a
 * third. */
static void mark_verl_data(struct scan *scan)
{
    vec_each (unit, scan->found)
        if (text_is(unit->step, "data.pt") && has_file(scan->files, "actor", "."))
            unit->role = PART_SIDE;
}

static void find_components(struct scan *scan)
{
    if (*scan->listing->folder)
        return;
    mark_verl_data(scan);
    if (units_have_usual_model(scan->found))
        add_shards_beside_merged(scan);
    else
        add_components(scan);
}

const struct format components_format = {.find = find_components};
