core_sources += files(
  'change.c',
  'data.c',
  'overlay.c',
  'rows.c',
)
