#compdef ckptfs
# Zsh completion for ckptfs. Commands, options and operands come from the program's own --help.

local program=${(Q)words[1]/#\~\//$HOME/} line kind MATCH MBEGIN MEND
local -a commands specs match mbegin mend

if ((CURRENT == 2)) || [[ $CURRENT == 3 && $words[2] == help ]]; then
    for line in ${(f)"$($program --help 2>/dev/null)"}; do
        [[ $line =~ '^  ([a-z]+) .*  (.*)$' ]] && commands+=("$match[1]:$match[2]")
    done
    ((CURRENT == 2)) || commands+=('views:the terms of a view')
    [[ $PREFIX == -* ]] && commands=('--help:list the commands' '--version:print the version')
    _describe command commands
    return
fi

# _ckptfs_ask KIND: offers what the program finds for the line so far.
local -a earlier=("${(@)${(@Q)words[2,CURRENT-1]}/#\~\//$HOME/}")
_ckptfs_ask() {
    local -a found=(${(f)"$($program --complete $1 "${(Q)PREFIX}" "${(@)earlier}" 2>/dev/null)"})
    compadd -S '' -- ${(M)found:#*[/=]}
    compadd -- ${found:#*[/=]}
}

# How to complete each kind of value that --help names.
local -A actions=(
    CKPT _files ADAPTER _files RUN _files A _files B _files FILE _files OUT _files
    DIR '_files -/' MNT '_files -/'
    NAME=FILE '{compset -P 1 "*=" && _files}'
    PATH=FILE '{compset -P 1 "*=" && _files}'
    PATH '{_ckptfs_ask PATH}' GLOB '{_ckptfs_ask GLOB}' SPEC '{_ckptfs_ask SPEC}'
    PART '(rank row layer)'
    TARGET '(hf trainer trainer-fsdp dcp megatron universal orbax)'
    FORM '(npy bin safetensors pt)'
    COLUMN '(path dtype shape count nan inf zeros min max mean rms)'
    OPTIONS '_sequence compadd - ro allow_other auto_unmount'
    'I/N|auto' '(auto)'
    NAME '(sgd adam adamw adamax nadam radam adagrad adadelta rmsprop rprop asgd adafactor sparse_adam muon
        fused_adam cpu_adam torchrec_rowwise_adagrad fbgemm_adagrad fbgemm_rowwise_adagrad fbgemm_adam fbgemm_lamb
        fbgemm_partial_rowwise_adam fbgemm_partial_rowwise_lamb)'
)
[[ $words[2] == diff ]] && actions[COLUMN]='(path status max_abs rel_l2 detail)'

for line in ${(f)"$($program help $words[2] 2>/dev/null)"}; do
    if [[ $line == Usage:*CKPT...* ]]; then
        specs+=('*:CKPT:_files')
    elif [[ $line == Usage:* ]]; then
        for kind in ${=line#*\] }; do
            [[ $kind == \[* ]] && specs+=("*:GLOB:$actions[GLOB]") || specs+=(":${kind}:${actions[$kind]:- }")
        done
    elif [[ $line =~ '^  (-[-a-z]+) ([A-Z][^ ]*) +(.*)$' ]]; then
        kind=$match[2]
        [[ $match[1] == --* ]] && match[1]+='=' || match[1]+='+'
        specs+=("*${match[1]}[${match[3]//\]/\\]}]:${kind//:/\\:}:${actions[$kind]:- }")
    elif [[ $line =~ '^  (-[-a-z]+) +(.*)$' ]]; then
        specs+=("${match[1]}[${match[2]//\]/\\]}]")
    fi
done

shift words
((CURRENT--))
_arguments -S : $specs
