# `mount -t fuse.ckptfs` needs no file of ours: fuse3's mount.fuse3 runs `ckptfs CKPT MNT -o ...`.
install_man('../../docs/ckptfs.1')
install_data('ckptfs.bash', rename: 'ckptfs', install_dir: get_option('datadir') / 'bash-completion/completions')
install_data('ckptfs.zsh', rename: '_ckptfs', install_dir: get_option('datadir') / 'zsh/site-functions')
