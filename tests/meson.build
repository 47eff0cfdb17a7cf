subdir('unit')
subdir('fuzz')

executable('reform', 'tools/reform.c', dependencies: core)
if not is_static_program
  executable('use-library', 'tools/use_library.c',
    include_directories: '../src',
    link_with: libckptfs,
    dependencies: dependency('threads'),
  )
endif

test_file_systems = {'slowfs': files('tools/slowfs.c'), 'idlefs': files('bench/idlefs.c')}

# These are loaded ahead of any sanitizer, so they are built without one.
foreach name : ['failalloc', 'nolocks']
  shared_module(name, 'tools' / name + '.c',
    dependencies: cc.find_library('dl', required: false),
    override_options: ['b_sanitize=none', 'b_lto=false'],
    build_by_default: not is_static_program,
  )
endforeach
