/* The names of Orbax's files, for reading and for writing. */
#pragma once

#define ORBAX_TREE "_METADATA"
#define ORBAX_STRINGS "_strings.json"
#define ORBAX_AGGREGATE "checkpoint"
#define ORBAX_SAVE "_CHECKPOINT_METADATA"
#define ORBAX_COMMIT "commit_success.txt"
