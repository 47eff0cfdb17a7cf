core_sources += files(
  'breakdown.c',
  'check.c',
  'compare.c',
  'diff.c',
  'findings.c',
  'measure.c',
  'scan.c',
  'stats_table.c',
  'sweep.c',
  'training.c',
)
