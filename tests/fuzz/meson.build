# With libFuzzer each target is a fuzzer. Without it, each replays the inputs in finds/ that once broke it.
fuzzing = ' '.join(get_option('c_args')).contains('fuzzer-no-link')

foreach name : ['pickle', 'unfold', 'zip', 'tar', 'json', 'npy', 'safetensors', 'spec', 'checkpoint']
  program = executable('fuzz-' + name, name + '.c', 'input.c', fuzzing ? [] : 'replay.c',
    dependencies: core,
    link_args: fuzzing ? ['-fsanitize=fuzzer'] : [],
  )
  if not fuzzing
    test('finds-' + name, program,
      args: [meson.current_source_dir() / 'finds' / name],
      env: {'CKPTFS_FIXTURES': meson.project_source_root() / 'tests' / 'fixtures'},
      timeout: 120,
    )
  endif
endforeach
