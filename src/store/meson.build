core_sources += files(
  'decoder.c',
  'descriptors.c',
  'disk.c',
  'file.c',
  'fileset.c',
  'nearby.c',
  'permissions.c',
  'spill.c',
  'storage.c',
  'unpack.c',
  'watch.c',
  'window.c',
)
