core_sources += files(
  'check.c',
  'compare.c',
  'diff.c',
  'findings.c',
  'measure.c',
  'sweep.c',
  'training.c',
)
