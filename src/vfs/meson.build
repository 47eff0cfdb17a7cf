program_sources += files(
  'access.c',
  'caller.c',
  'draft.c',
  'hints.c',
  'inodes.c',
  'lookup.c',
  'names.c',
  'privacy.c',
  'reading.c',
  'writing.c',
)
