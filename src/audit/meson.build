core_sources += files(
  'check.c',
  'compare.c',
  'diff.c',
  'findings.c',
  'measure.c',
  'stats_table.c',
  'sweep.c',
  'training.c',
)
