core_sources += files(
  'change.c',
  'data.c',
  'edits.c',
  'overlay.c',
  'rows.c',
)
