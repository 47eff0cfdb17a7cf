subdir('unit')
subdir('fuzz')

test_file_systems = {'slowfs': files('tools/slowfs.c'), 'idlefs': files('bench/idlefs.c')}
