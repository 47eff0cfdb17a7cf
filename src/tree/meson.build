core_sources += files(
  'attributes.c',
  'checkpoint.c',
  'copy.c',
  'describe.c',
  'edit.c',
  'files.c',
  'glob_set.c',
  'history.c',
  'reader.c',
  'settings.c',
  'steps.c',
  'tree.c',
)
