project('ckptfs', 'c',
  version: '0.1.0',
  meson_version: '>= 0.61',
  default_options: ['c_std=c11', 'warning_level=2', 'buildtype=debugoptimized', 'b_lto=true'],
)

cc = meson.get_compiler('c')
add_project_arguments(
  '-D_GNU_SOURCE', '-D_FILE_OFFSET_BITS=64', '-DCKPTFS_VERSION="@0@"'.format(meson.project_version()),
  # Statistics must round alike on every processor.
  '-ffp-contract=off',
  cc.get_supported_arguments(
    '-Wconversion', '-Wshadow', '-Wmissing-prototypes', '-Wstrict-prototypes', '-Wvla', '-Wundef', '-Wformat-security',
    '-fstack-protector-strong',
    # Zero is the intended value of the fields that an initializer leaves out, and messages are cut on purpose.
    '-Wno-missing-field-initializers', '-Wno-missing-braces', '-Wno-format-truncation',
  ),
  language: 'c',
)

# A static program is asked for with -Dc_link_args=-static.
is_static_program = get_option('c_link_args').contains('-static')
# pyproject.toml asks for the contents of a wheel, in which all but the C library is static if the system has it so.
is_wheel = get_option('python.purelibdir') != ''
is_static = is_static_program or is_wheel
unistring = cc.find_library('unistring', has_headers: 'unistr.h', static: is_static, required: not is_wheel)
xxhash = dependency('libxxhash', static: is_static)
libraries = [
  xxhash,
  dependency('sqlite3', static: is_static),
  dependency('jansson', version: '>= 2.13', static: is_static),
  dependency('libpcre2-8', version: '>= 10.30', static: is_static),
  dependency('libzstd', static: is_static),
  dependency('zlib', static: is_static),
  dependency('yaml-0.1', static: is_static),
  unistring.found() ? unistring : cc.find_library('unistring', has_headers: 'unistr.h'),
  dependency('threads'),
  cc.find_library('m'),
]
fuse = dependency('fuse3', version: '>= 3.10', static: is_static)
if cc.has_header('xxh_x86dispatch.h', dependencies: xxhash) and cc.has_function('XXH3_128bits_update_dispatch', dependencies: xxhash)
  add_project_arguments('-DHAVE_XXH_DISPATCH', language: 'c')
endif

subdir('src')

fuse_interface = '-DFUSE_USE_VERSION=' + (fuse.version().version_compare('>= 3.12') ? '312' : '35')
ckptfs = executable('ckptfs', program_sources,
  c_args: fuse_interface,
  dependencies: [core, fuse],
  link_args: is_wheel ? '-Wl,--wrap=hypot' : [],
  # The program does not load the library. This makes `ninja ckptfs` build all that `meson install` needs.
  link_depends: is_static_program ? [] : libckptfs,
  install: true,
)
if is_wheel
  subdir_done()
endif

subdir('tests')
foreach name, sources : test_file_systems
  executable(name, sources, dependencies: [fuse, dependency('threads')])
endforeach
subdir('src/packaging')
