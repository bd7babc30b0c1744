# What the deb and the rpm do on a node. Each of their scripts holds a copy, since some run when the files are gone.
#
# A running job goes on loading gitm's libraries and modules, and a Prolog that is missing for a moment drains the
# node. So nothing runs from the files that the package manager replaces and deletes. Each version runs from hard links
# to them, which stay for as long as something needs them.
set -e
top=/usr/lib/gitm
release=@RELEASE@
slurm=@SLURM@
plugstack=/etc/slurm/plugstack.conf
entry=$plugstack.d/gitm.conf

say() { echo "gitm: $*" >&2; }
point() { ln -sfn "$1" "$2.new" && mv -T "$2.new" "$2"; }
systemd() { [ ! -d /run/systemd/system ] || systemctl "$@" || say "systemctl $* failed; jobs run unchanged without gitmd"; }

# A step that is just starting may have been given a version's paths without showing them yet.
note_steps() {
    grep -las '^slurmstepd: \[' /proc/[0-9]*/cmdline > "$1/steps" || true
}

in_use() {
    [ -f "$1/steps" ] || note_steps "$1"
    while read -r step; do
        if grep -qas '^slurmstepd: \[' "$step"; then return 0; fi
    done < "$1/steps"
    found=0
    timeout 60 grep -qasF "$1/" /proc/[0-9]*/environ /proc/[0-9]*/cmdline /proc/[0-9]*/maps || found=$?
    [ $found = 0 ] || [ $found = 124 ]
}

sweep() {
    for old in "$top"/releases/*; do
        if [ -d "$old" ] && [ "$old" != "$(readlink "$top/current")" ] && ! in_use "$old"; then rm -rf "$old"; fi
    done
}

# In its files, in the configuration that it is running with, or in a prolog or epilog of the site's.
slurm_names_gitm() {
    running=
    if grep -qsx slurmd /proc/[0-9]*/comm; then
        running=$(timeout 20 scontrol show config 2>/dev/null) || return 0
    fi
    case $running in *"$top/"*) return 0 ;; esac
    # shellcheck disable=SC2046
    grep -RqsI "^[^#]*$top/" /etc/slurm /run/slurm/conf ${SLURM_CONF:+"$SLURM_CONF"} \
        $(echo "$running" | sed -En 's/^(Prolog|Epilog|PlugStackConfig|SLURM_CONF)(\[[0-9]+\])? *= *\//\//p')
}

activate() {
    getent passwd gitm >/dev/null ||
        useradd --system --user-group --no-create-home --home-dir /var/lib/gitm --shell /usr/sbin/nologin gitm
    new=$top/releases/$release
    if [ ! -d "$new" ]; then
        install -d -m 755 "$top/releases"
        rm -rf "$new.new"
        cp -al "$top/package" "$new.new"
        mv -T "$new.new" "$new"
    fi
    rm -f "$new/steps"
    point "$new" "$top/current"
    for part in gitm.so gitm-prolog gitm-epilog; do point "current/$part" "$top/$part"; done

    if ! grep -qs '^[^#]*gitm\.so' "$plugstack" && [ ! -e "$entry" ]; then
        (umask 022 && mkdir -p "$plugstack.d")
        point /etc/gitm/plugstack.conf "$entry"
        grep -qs '^[^#]*include.*plugstack\.conf\.d' "$plugstack" ||
            say "to offer --gitm, add this line to $plugstack: include $plugstack.d/*.conf"
    fi
    case $(slurmd -V 2>/dev/null) in
        '' | *" $slurm."*) ;;
        *) say "warning: this package is for Slurm $slurm, and $(slurmd -V) will not load its plugin" ;;
    esac
    systemd daemon-reload
    systemd try-restart gitmd.service
    sweep
}

deactivate() {
    [ "$(readlink "$entry")" != /etc/gitm/plugstack.conf ] || rm "$entry"
    systemd stop gitmd.service
    systemctl --quiet disable gitmd.service 2>/dev/null || true
}

clear_away() {
    systemd daemon-reload
    if [ -e "$top/current" ] && slurm_names_gitm; then
        say "Slurm's configuration may still name files in $top, so they stay, and do nothing without gitmd."
        say "Take those lines out, run 'scontrol reconfigure', and delete $top when this node's jobs have ended."
        sweep
        return
    fi
    rm -f "$top/current" "$top/gitm.so" "$top/gitm-prolog" "$top/gitm-epilog"
    sweep
    rmdir "$top/releases" "$top" 2>/dev/null || true
    if [ -d "$top/releases" ]; then
        say "running jobs may still need $top; delete it when they have ended"
    else
        rm -rf /run/gitm
    fi
}

# The ledger, its key, and the spools and compile caches that running jobs write to.
purge() {
    for old in "$top"/releases/*; do
        if [ -d "$old" ] && in_use "$old"; then
            say "running jobs may still need /var/lib/gitm; delete it when they have ended"
            return
        fi
    done
    rm -rf /var/lib/gitm /run/gitm
}
