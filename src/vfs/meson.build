program_sources += files(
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
