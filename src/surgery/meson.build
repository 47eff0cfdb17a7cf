core_sources += files(
  'config.c',
  'layers.c',
  'names.c',
  'optimizer.c',
  'plan.c',
  'resize.c',
  'select.c',
  'set.c',
)
