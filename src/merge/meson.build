core_sources += files(
  'adapter.c',
  'adapter_config.c',
  'lora.c',
  'mean.c',
  'merging.c',
)
