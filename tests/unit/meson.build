unit_support = static_library('unit-support', 'check.c', 'samples.c', 'sharded.c', dependencies: core)

foreach name : [
  'architecture', 'arithmetic',
  'derive', 'layout', 'patterns',
  'arrays', 'cast', 'gather', 'geometry', 'item', 'json', 'kernels', 'map', 'names', 'pickle', 'piece_text', 'spec', 'stats',
  'text', 'threads', 'unwind', 'unfold', 'unpack', 'values', 'zip',
]
  program = executable('test-' + name, 'test_' + name + '.c', link_with: unit_support, dependencies: core)
  test(name, program, suite: 'unit', timeout: 120)
endforeach
