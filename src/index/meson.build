core_sources += files(
  'build.c',
  'cache.c',
  'digests.c',
  'folder.c',
  'load.c',
  'memos.c',
  'piece_text.c',
  'place.c',
  'records.c',
  'tables.c',
)
