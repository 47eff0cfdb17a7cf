core_sources = []
program_sources = []

# It is used as custom_target(input: FILES, output: 'NAME.c', command: [embed, 'SYMBOL', '@OUTPUT@', '@INPUT@']).
embed = find_program('base/embed.py')

# A folder uses only those before it.
subdir('base')
subdir('store')
subdir('codec')
subdir('tensor')
subdir('model')
subdir('format')
subdir('naming')
subdir('index')
subdir('overlay')
subdir('mapping')
subdir('view')
subdir('convert')
subdir('merge')
subdir('export')
subdir('surgery')
subdir('audit')
subdir('tree')
subdir('timeline')
subdir('vfs')
subdir('fuse')
subdir('cli')

core = declare_dependency(
  link_with: static_library('core', core_sources, dependencies: libraries, gnu_symbol_visibility: 'hidden'),
  include_directories: '.',
  dependencies: libraries,
)

if not is_static_program
  subdir('library')
  subdir('python/ckptfs')
endif
