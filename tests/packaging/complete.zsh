# usage: zsh -f complete.zsh FOLDER LINE...
# Types each LINE and a tab into a real zsh whose fpath has FOLDER, and prints the matches of each on one line.
zmodload zsh/zpty
export FOLDER=$1 MATCHES=$PWD/matches TERM=dumb
cat >completion.zshrc <<'RC'
fpath=($FOLDER $fpath)
autoload -Uz compinit && compinit -uD
compadd() {
    local -a found
    (( ${@[(I)-[OAD]]} )) || builtin compadd -O found "$@"
    print -rn -- "$found " >>$MATCHES
    builtin compadd "$@"
}
tab() {
    zle complete-word
    print >>$MATCHES
    BUFFER=
    print $((6 * 7))-finished
}
unsetopt auto_list auto_menu
zle -N tab
bindkey '^I' tab
print $((6 * 7))-finished
RC
: >$MATCHES
zpty shell zsh -fi
zpty -w shell source completion.zshrc
zpty -r shell seen '*42-finished*'
for line in ${@:2}; do
    zpty -wn shell $line$'\t'
    zpty -r shell seen '*42-finished*'
done
zpty -d shell
cat $MATCHES
