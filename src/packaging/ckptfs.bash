# Bash completion for ckptfs. Commands, options and operands come from the program's own --help.
# It needs nothing from the bash-completion package, so it can also be sourced by hand.
# shellcheck shell=bash

# Offers those of its arguments that start with $current.
_ckptfs_offer() {
    local word
    for word; do
        [[ $word != "$current"* ]] || COMPREPLY+=("$word")
    done
}

# _ckptfs_ask KIND: offers what the program finds for the line so far.
_ckptfs_ask() {
    local words=() word at glue=''
    # The words that bash has cut at = and : are joined again, and their quotes are taken off.
    for ((at = 1; at <= COMP_CWORD; at++)); do
        word=${COMP_WORDS[at]//[\\\'\"]/}
        if [[ $glue || $word == [=:] ]]; then
            words[-1]+=$word
        else
            words+=("${word/#\~\//$HOME/}")
        fi
        glue=${word//[!=:]/} && [[ $glue == "$word" ]] || glue=''
    done
    local typed=${words[-1]} ending=${current//[\\\'\"]/}
    unset 'words[-1]'
    [[ $typed != --*=* ]] || typed=${typed#*=}
    while IFS= read -r word; do
        word=${word:${#typed}-${#ending}}
        [[ $word != *[/=] ]] || compopt -o nospace 2>/dev/null
        [[ $current == [\'\"]* ]] || printf -v word %q "$word"
        COMPREPLY+=("${word//\\,/,}")
    done < <("$program" --complete "$1" "$typed" "${words[@]}" 2>/dev/null)
}

# _ckptfs_value KIND: completes what --help calls KIND.
_ckptfs_value() {
    local points
    case $1 in
    DIR | MNT) compopt -o dirnames 2>/dev/null ;;
    CKPT | ADAPTER | RUN | A | B | FILE | NAME=FILE | PATH=FILE | OUT) compopt -o default 2>/dev/null ;;
    MOUNTED)
        mapfile -t points < <(awk '$3 == "fuse.ckptfs" { gsub(/\\040/, " ", $2); print $2 }' /proc/self/mounts)
        _ckptfs_offer "${points[@]}"
        compopt -o filenames -o dirnames 2>/dev/null
        ;;
    PATH | GLOB | SPEC) _ckptfs_ask "$1" ;;
    TARGET) _ckptfs_offer hf trainer trainer-fsdp dcp megatron universal orbax ;;
    FORM) _ckptfs_offer npy bin safetensors pt ;;
    COLUMN)
        if [[ $command == diff ]]; then
            _ckptfs_offer path status max_abs rel_l2 detail
        else
            _ckptfs_offer path dtype shape count nan inf zeros min max mean rms
        fi
        ;;
    PART) _ckptfs_offer rank row layer ;;
    OPTIONS) _ckptfs_offer ro allow_other auto_unmount ;;
    'I/N|auto') _ckptfs_offer auto ;;
    NAME)
        _ckptfs_offer sgd adam adamw adamax nadam radam adagrad adadelta rmsprop rprop asgd adafactor sparse_adam muon \
            fused_adam cpu_adam torchrec_rowwise_adagrad fbgemm_{adagrad,rowwise_adagrad,{,partial_rowwise_}{adam,lamb}}
        ;;
    esac
    return 0
}

_ckptfs() {
    local program=${1/#\~\//$HOME/} current=${COMP_WORDS[COMP_CWORD]} command=${COMP_WORDS[1]}
    local line word at operand=0 wanted='' ended='' commands operands=()
    local option_line='^  (-[-a-z]+) ([A-Z][^ ]*)?'
    local -A values=([--help]='')
    COMPREPLY=()

    if ((COMP_CWORD == 1)) || [[ $COMP_CWORD == 2 && $command == help ]]; then
        mapfile -t commands < <("$program" --help 2>/dev/null | sed -n 's/^  \([a-z]\{1,\}\) .*/\1/p')
        ((COMP_CWORD == 1)) || commands+=(views)
        [[ $current != -* ]] || commands=(--help --version)
        _ckptfs_offer "${commands[@]}"
        return 0
    fi

    while IFS= read -r line; do
        if [[ $line == Usage:* ]]; then
            read -ra operands <<<"${line#*] }"
        elif [[ $line =~ $option_line ]]; then
            values[${BASH_REMATCH[1]}]=${BASH_REMATCH[2]}
        fi
    done < <("$program" help "$command" 2>/dev/null)
    [[ $command != unmount ]] || operands=(MOUNTED)

    # Bash makes a word of each = and :, so the word after one belongs to the word before it.
    for ((at = 2; at < COMP_CWORD; at++)); do
        word=${COMP_WORDS[at]}
        if [[ $word == [=:] || ${COMP_WORDS[at + 1]} == [=:] && $word != -* ]]; then
            continue
        elif [[ $wanted ]]; then
            wanted=
        elif [[ $ended || $word != -?* ]]; then
            operand=$((operand + 1))
        elif [[ $word == -- ]]; then
            ended=yes
        else
            wanted=${values[$word]-}
        fi
    done
    [[ $current != = ]] || current=

    if [[ $wanted ]]; then
        _ckptfs_value "$wanted"
    elif [[ $current == -* && ! $ended ]]; then
        _ckptfs_offer "${!values[@]}"
    elif ((operand + 1 >= ${#operands[@]})) && [[ ${operands[*]} == *'[GLOB...]' ]]; then
        _ckptfs_value GLOB
    elif [[ ${operands[0]-} == CKPT... ]]; then
        _ckptfs_value CKPT
    else
        _ckptfs_value "${operands[operand]-}"
    fi
}

complete -F _ckptfs ckptfs
