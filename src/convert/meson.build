core_sources += files(
  'carry.c',
  'cursor.c',
  'fit.c',
  'fit_groups.c',
  'pairs.c',
  'refill.c',
  'report.c',
  'rewrite.c',
  'rewrite_optimizer.c',
  'scheduler.c',
  'ties.c',
)
