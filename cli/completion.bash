# shellcheck shell=bash
# Bash completion for gradbus and gradbusd. Commands and options come from their own --help.

_gradbus_offer() {
    mapfile -t -O "${#COMPREPLY[@]}" COMPREPLY < <(compgen -W "$1" -- "${COMP_WORDS[COMP_CWORD]}")
}

# The arguments are the command whose options to offer. With no offer, bash completes file names.
_gradbus_offer_options() {
    case ${COMP_WORDS[COMP_CWORD - 1]} in
    --backing) _gradbus_offer "memfd posix" ;;
    --gpu-sharing) _gradbus_offer "auto ipc" ;;
    --loop) _gradbus_offer "auto io_uring epoll" ;;
    --sort) _gradbus_offer "bytes ops latency wait memory name" ;;
    *)
        [[ ${COMP_WORDS[COMP_CWORD]} == -* ]] || return 0
        _gradbus_offer "$({ "$@" --help 2>/dev/null; echo --help; } |
            grep -oE -- '--[a-z][a-z-]+' | sort -u)"
        ;;
    esac
}

_gradbus() {
    COMPREPLY=()
    if ((COMP_CWORD == 1)); then
        _gradbus_offer "$("$1" --help | sed -n 's/^  \([a-z]*\) .*/\1/p') --help --version"
    elif [[ " ${COMP_WORDS[*]:0:COMP_CWORD} " != *" -- "* ]]; then
        _gradbus_offer_options "$1" "${COMP_WORDS[1]}"
    elif [[ ${COMP_WORDS[COMP_CWORD - 1]} == -- ]]; then
        mapfile -t COMPREPLY < <(compgen -c -- "${COMP_WORDS[COMP_CWORD]}")
    fi
}

_gradbusd() {
    COMPREPLY=()
    _gradbus_offer_options "$1"
}

complete -o default -F _gradbus gradbus
complete -o default -F _gradbusd gradbusd
