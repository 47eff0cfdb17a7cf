# A folder uses only those before it.
core_sources = files(
  'base/arena.c', 'base/buffer.c', 'base/database.c', 'base/dtype.c', 'base/error.c', 'base/json.c', 'base/lock.c',
  'base/map.c', 'base/memory.c', 'base/nearest.c', 'base/problems.c', 'base/shape.c', 'base/slabs.c', 'base/table.c',
  'base/text.c', 'base/threads.c', 'base/unicode.c', 'base/unwind.c',
  'store/descriptors.c', 'store/disk.c', 'store/file.c', 'store/fileset.c', 'store/storage.c', 'store/unpack.c',
  'store/watch.c', 'store/window.c',
  'codec/array.c', 'codec/npy.c', 'codec/pickle_build.c', 'codec/pickle_copy.c', 'codec/pickle_dump.c',
  'codec/pickle_equal.c', 'codec/pickle_from_json.c', 'codec/pickle_json.c', 'codec/pickle_number.c',
  'codec/pickle_parse.c', 'codec/pickle_repr.c', 'codec/pickle_value.c', 'codec/pickle_walk.c',
  'codec/pickle_write.c', 'codec/ref_map.c', 'codec/safetensors.c', 'codec/sniff.c', 'codec/torchsave.c',
  'codec/zip.c',
  'tensor/cast.c', 'tensor/digest.c', 'tensor/gather.c', 'tensor/kernels.c', 'tensor/kernels_avx2.c',
  'tensor/layout.c', 'tensor/region.c', 'tensor/stats.c', 'tensor/survey.c', 'tensor/tensor.c', 'tensor/transfer.c',
  'format/claims.c', 'format/discover.c', 'format/format.c', 'format/placed.c',
  'format/run.c', 'format/safetensors_file.c', 'format/saved.c', 'format/unfold.c', 'format/unit.c',
  'format/dcp/dcp.c',
  'format/torch/files.c',
  'format/deepspeed/cut.c', 'format/deepspeed/deepspeed.c', 'format/deepspeed/join.c', 'format/deepspeed/models.c',
  'format/deepspeed/names.c', 'format/deepspeed/optimizers.c', 'format/deepspeed/patterns.c',
  'format/deepspeed/plan.c', 'format/deepspeed/universal.c',
  'catalog/catalog.c', 'catalog/containers.c', 'catalog/entry.c', 'catalog/fqn.c', 'catalog/ids.c', 'catalog/index.c',
  'catalog/naming.c', 'catalog/optimizers.c', 'catalog/owners.c', 'catalog/piece_text.c', 'catalog/place.c',
  'catalog/states.c', 'catalog/structures.c',
  'overlay/change.c', 'overlay/initial.c', 'overlay/overlay.c', 'overlay/snapshot.c',
  'audit/check.c', 'audit/compare.c', 'audit/measure.c', 'audit/sweep.c',
  'view/cut.c', 'view/spec.c', 'view/view.c',
  'export/dcp.c', 'export/dcp_keys.c', 'export/dcp_metadata.c', 'export/export.c', 'export/form.c',
  'export/state_dict.c', 'export/structures.c', 'export/torch_file.c', 'export/universal.c', 'export/vfile.c',
  'export/weights.c',
  'tree/attributes.c', 'tree/checkpoint.c', 'tree/copy.c', 'tree/describe.c', 'tree/edit.c', 'tree/reader.c', 'tree/scene.c',
  'tree/steps.c', 'tree/tree.c',
)

program_sources = files(
  'fuse/attributes.c', 'fuse/inodes.c', 'fuse/mount.c', 'fuse/process.c', 'fuse/reads.c', 'fuse/stage.c',
  'fuse/watcher.c', 'fuse/writers.c', 'fuse/writes.c',
  'cli/cat.c', 'cli/check.c', 'cli/diff.c', 'cli/export.c', 'cli/info.c', 'cli/ls.c', 'cli/main.c', 'cli/mount.c',
  'cli/open.c', 'cli/options.c', 'cli/output.c', 'cli/prime.c', 'cli/revert.c', 'cli/stats.c', 'cli/sum.c',
)

core = declare_dependency(
  link_with: static_library('ckptfs', core_sources, dependencies: libraries),
  include_directories: '.',
  dependencies: libraries,
)
