program_sources += files(
  'direct_mmap.c',
  'mount.c',
  'operations.c',
)
