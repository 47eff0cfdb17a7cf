program_sources += files(
  'mount.c',
  'operations.c',
)
