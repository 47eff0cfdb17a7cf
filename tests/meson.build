subdir('unit')
subdir('fuzz')

test_file_systems = {'slowfs': files('tools/slowfs.c'), 'idlefs': files('bench/idlefs.c')}

# It is loaded ahead of any sanitizer, so it is built without one.
shared_module('failalloc', 'tools/failalloc.c',
  dependencies: cc.find_library('dl', required: false),
  override_options: ['b_sanitize=none', 'b_lto=false'],
  build_by_default: not is_static,
)
