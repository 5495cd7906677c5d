#!/usr/bin/env bash
# QEMU, Buildah, Compose, and a bare Debian for tests/shipping with all that those tests install into it.
set -euo pipefail
export DEBIAN_FRONTEND=noninteractive
apt-get -o DPkg::Lock::Timeout=600 install -y --no-install-recommends \
    apt-utils buildah e2fsprogs eatmydata mmdebstrap qemu-system-x86

cache=${XDG_CACHE_HOME:-$HOME/.cache}/ska
if [[ ! -x $cache/compose-5/bin/docker-compose ]]; then
    micromamba create --yes --quiet --prefix "$cache/compose-5" --channel conda-forge docker-compose=5
fi

debian=$cache/debian
recipe=$(sha256sum < "$0")

# Run a command in a tree, with the cache as its only source of packages.
inside() {
    unshare --mount --pid --fork sh -ec '
        mount --bind -o ro "$1/packages" "$2/srv"
        mount --rbind /dev "$2/dev"
        mount -t proc proc "$2/proc"
        shift
        exec chroot "$@"' - "$debian" "$debian/$1" "${@:2}"
}

if [[ ! -f $debian/recipe || $(< "$debian/recipe") != "$recipe" ]]; then
    rm -rf "$debian"
    mkdir -p "$debian/packages/wheels"
    mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' 'Codename: bookworm' | sed -n 1p)
    system=(systemd dbus kmod openssh-server)
    # Only downloaded, so that a package which the guide or the Containerfile forgets is missed.
    offered=(ca-certificates curl iproute2 iputils-ping wireguard-go wireguard-tools)

    # base: the container's base image, with the Python that users have.
    eatmydata mmdebstrap --variant=minbase --aptopt='Acquire::Check-Valid-Until "false"' \
        --dpkgopt=force-unsafe-io --dpkgopt='path-exclude=/usr/share/locale/*' \
        --customize-hook="chroot \$1 apt-get install -y -qq --download-only --no-install-recommends ${system[*]} ${offered[*]}" \
        --customize-hook="mv \$1/var/cache/apt/archives/*.deb '$debian/packages'" \
        bookworm "$debian/base" "$mirror"
    (cd "$debian/packages" && apt-ftparchive packages . > Packages)
    echo 'deb [trusted=yes] file:/srv ./' > "$debian/base/etc/apt/sources.list"
    printf '[global]\nno-index = yes\nfind-links = /srv/wheels\n' > "$debian/base/etc/pip.conf"
    micromamba create --yes --quiet --always-copy --channel conda-forge \
        --prefix "$debian/base/opt/python" --relocate-prefix /opt/python python=3.15 pip
    ln -s /opt/python/bin/python3 "$debian/base/usr/local/bin/python3"
    inside base python3 -m compileall -q -j 0 /opt/python/lib/python3.15

    # machine: the same with an init system, sshd and a kernel's modules. This kernel needs no initrd.
    cp -a "$debian/base" "$debian/machine"
    inside machine apt-get update -qq
    inside machine apt-get install -y -qq --no-install-recommends "${system[@]}"
    kernel=$(apt-cache depends linux-image-cloud-amd64 | sed -n 's/.*Depends: linux-image-//p')
    (cd "$debian" && apt-get download "linux-image-$kernel" && dpkg -x linux-image-*.deb kernel)
    mv "$debian/kernel/lib/modules" "$debian/machine/usr/lib/"
    mv "$debian"/kernel/boot/vmlinuz-* "$debian/vmlinuz"
    inside machine depmod "$kernel"
    rm -r "$debian"/linux-image-*.deb "$debian/kernel"
    echo "$recipe" > "$debian/recipe"
fi

# The dependencies of the package with the extras that the image takes, and its build backend.
wheels=$(mktemp -d)
"$debian/base/opt/python/bin/python3" -m pip wheel --quiet -c requirements.lock --find-links "$debian/packages/wheels" -w "$wheels" \
    '.[postgres]' hatchling
rm -rf "$wheels"/quantum_ska-* "$debian/packages/wheels"
chmod 755 "$wheels"
mv "$wheels" "$debian/packages/wheels"
