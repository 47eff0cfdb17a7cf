core_sources += files(
  'descriptors.c',
  'disk.c',
  'file.c',
  'fileset.c',
  'permissions.c',
  'storage.c',
  'unpack.c',
  'watch.c',
  'window.c',
)
