library_sources = files('call.c', 'checkpoint.c', 'dcp.c', 'file.c', 'listing.c', 'read.c', 'tensor.c')
# The pool's threads outlive any handle, so the library must never be unloaded.
library_link_args = ['-Wl,-z,nodelete', '-Wl,--version-script=' + meson.current_source_dir() / 'symbols.map']
if is_wheel
  library_sources += files('old_hypot.c', 'static_jansson.c')
  library_link_args += ['-Wl,--wrap=hypot', '-Wl,--wrap=stdin', '-Wl,--exclude-libs,ALL']
  program_sources += files('old_hypot.c')
endif

# The first number of the version is the soname's, and changes only if the promise of ckptfs.h is broken.
libckptfs = shared_library('ckptfs', library_sources,
  version: '0.1.0',
  dependencies: core,
  gnu_symbol_visibility: 'hidden',
  link_args: library_link_args,
  link_depends: 'symbols.map',
  install: not is_wheel,
)

if not is_wheel
  install_headers('ckptfs.h')
  import('pkgconfig').generate(
    name: 'ckptfs',
    description: 'Reads sharded training checkpoints',
    libraries: ['-L${libdir}', '-lckptfs'],
    subdirs: '.',
  )
endif
