# With libFuzzer each target is a fuzzer. Without it, each replays its seeds, and the inputs in finds/ that once broke it.
fuzzing = ' '.join(get_option('c_args')).contains('fuzzer-no-link')

made = custom_target('made', output: 'made', command: [find_program('python3'), files('make_seeds.py'), '@OUTPUT@'])

foreach name : ['pickle', 'unfold', 'zip', 'tar', 'json', 'yaml', 'npy', 'safetensors', 'spec', 'mapping', 'checkpoint', 'fixture']
  program = executable('fuzz-' + name, name + '.c', 'input.c', fuzzing ? [] : 'replay.c',
    dependencies: core,
    link_args: fuzzing ? ['-fsanitize=fuzzer'] : [],
  )
  if not fuzzing
    seeds = name == 'checkpoint' ? made.full_path() / 'seeds' : meson.current_source_dir() / 'seeds' / name
    test('replay-' + name, program,
      args: [seeds, meson.current_source_dir() / 'finds' / name],
      depends: made,
      env: {'CKPTFS_FIXTURES': meson.project_source_root() / 'tests' / 'fixtures'},
      timeout: 120,
    )
  endif
endforeach
