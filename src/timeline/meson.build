core_sources += files(
  'judge.c',
  'locate.c',
  'page.c',
  'read.c',
  'trend.c',
)
core_sources += custom_target(
  input: files('page.html', 'page.css', 'page.js'),
  output: 'page_files.c',
  command: [embed, 'PAGE_FILES', '@OUTPUT@', '@INPUT@'],
)
