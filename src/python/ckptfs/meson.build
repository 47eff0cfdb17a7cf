# The package is put together in the build folder, where the tests import it. Only a wheel installs it.
package_files = {'libckptfs.so': libckptfs}
foreach name : ['__init__.py', '_checkpoint.py', '_file.py', '_library.py', '_tensor.py', 'py.typed', 'torch.py']
  package_files += {name: files(name)}
endforeach

package_folder = is_wheel ? import('python').find_installation(pure: true).get_install_dir() / 'ckptfs' : ''
foreach name, source : package_files
  custom_target(
    input: source,
    output: name,
    command: ['cp', '--remove-destination', '@INPUT@', '@OUTPUT@'],
    build_by_default: true,
    install: is_wheel,
    install_dir: package_folder,
  )
endforeach
