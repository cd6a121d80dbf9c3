# Read by a restricted bash with an empty PATH, ahead of a posted shell script. So no program can be
# started and no file written, while variables, tests and loops work as usual.

enable -n kill history fc

# Reports a command on $__zero3_fd: the exported variables, a mark, the words and a mark, each ended
# by NUL. Each begins with the process id, as the commands of a pipeline write side by side.
# A newline would split a write, so it is sent as \3.
# It answers 2, as it may have been asked for a number of GPUs, a port or a date.
command_not_found_handle() {
    local __name __field __fields=()
    trap - DEBUG
    for __name in $(compgen -e); do __fields+=("$__name=${!__name}"); done
    for __field in "${__fields[@]}" $'\1' "$@" $'\2'; do
        printf '%s %s\0' "${BASHPID:-0}" "${__field//$'\n'/$'\3'}"
    done >&$__zero3_fd
    echo 2
}

dirname() { local p=${*: -1}; if [[ $p == */* ]]; then echo "${p%/*}"; else echo .; fi; }
basename() { local p=${1##*/}; echo "${p%"$2"}"; }
realpath() { echo "${*: -1}"; }
readlink() { echo "${*: -1}"; }
# A restricted bash cannot change its folder, so this keeps a list of where it was told to go.
cd() { export __zero3_cd+="${*:+${*: -1}}"$'\n'; }
pushd() { cd "$@"; }
popd() { cd -; }
source() { : "$(command_not_found_handle source)"; }
.() { source; }
exec() { command_not_found_handle "$@"; }

# A restricted bash refuses a whole command for a redirection or a slash in its name. The trap below
# takes over such a command, and has bash skip it.
__zero3_own='^(\[\[|\(\(|(for|case|select|declare|typeset|local|export|readonly) |[[:alnum:]_]+\+?=\()'
__zero3_fixed='^(export )?(PATH|SHELL|ENV|BASH_ENV|HISTFILE)='
__zero3_redirection='^(.*) [0-9]*(>>?|&>>?|>\||>&) ?("[^"]*"|[^ "'\'']+)+$'

__zero3_strip() {
    __zero3_text=$1
    while [[ $__zero3_text =~ $__zero3_redirection ]]; do __zero3_text=${BASH_REMATCH[1]}; done
}

# Reports a program that is given by its path, and fails on any other. It has this name because bash
# does not split the assignments among alias's words.
alias() {
    local word
    for word in "$@" :; do [[ $word =~ ^[[:alpha:]_][][[:alnum:]_]*\+?= ]] || break; done
    [[ $word == */* ]] && (command_not_found_handle "$@")
}

shopt -s extdebug
trap '
    set +eu
    __zero3_strip "$BASH_COMMAND"
    if [[ $BASH_COMMAND =~ $__zero3_fixed ]]; then false
    elif [[ $BASH_COMMAND =~ $__zero3_own ]]; then true
    elif eval "alias $__zero3_text"; then false
    elif [[ $__zero3_text != "$BASH_COMMAND" ]]; then eval "$__zero3_text"; false
    fi
' DEBUG
