core_sources += files(
  'arch.c',
  'hf_forms.c',
  'layout.c',
  'megatron_args.c',
  'names.c',
  'parse.c',
  'rules.c',
  'scales.c',
  'stacks.c',
  'words.c',
)

built_in_mappings = files(
  'maps/hf-fused.map',
  'maps/maxtext.map',
  'maps/megatron.map',
  'maps/megatron-deepseek.map',
  'maps/torchtitan.map',
  'maps/torchtitan-deepseek.map',
)
core_sources += custom_target('mappings',
  input: built_in_mappings,
  output: 'mappings.c',
  command: [embed, 'BUILT_IN_MAPPINGS', '@OUTPUT@', '@INPUT@'],
)
# In a wheel, datadir stands for the prefix itself.
install_data(built_in_mappings, install_dir: get_option('datadir') / (is_wheel ? 'share/ckptfs' : 'ckptfs') / 'maps')
