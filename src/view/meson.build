core_sources += files(
  'cut.c',
  'spec.c',
  'view.c',
)
