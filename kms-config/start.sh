#!/usr/bin/env bash
# Build Cosmian KMS if it is not cached, make its certificates, and run it in the foreground on
# loopback with mutual TLS. Run it again with the same directory to restart it with its keys.
set -euo pipefail

usage() {
    cat <<USAGE
usage: $0 [--dir DIR] [--port PORT] [--rsa] [--softhsm]

  --dir DIR    where keys, certificates and client.toml live (default: ~/.local/share/ska-kms)
  --port PORT  the port on 127.0.0.1 (default: 9998)
  --rsa        in a new directory, make RSA-2048 certificates instead of ECDSA P-256
  --softhsm    in a new directory, keep the KMS's keys wrapped by a key in SoftHSM
USAGE
}

fail() { echo "$0: $1" >&2 && exit "${2:-1}"; }

here=$(cd "$(dirname "$0")" && pwd)
dir=$HOME/.local/share/ska-kms
port=9998
new_key=(-newkey ec -pkeyopt ec_paramgen_curve:P-256)
softhsm=false
while (($#)); do
    case $1 in
    --dir | --port)
        [[ -n ${2:-} ]] || fail "$1 needs a value" 2
        declare "${1#--}=$2"
        shift
        ;;
    --rsa) new_key=(-newkey rsa:2048) ;;
    --softhsm) softhsm=true ;;
    -h | --help) usage && exit ;;
    *) usage >&2 && exit 2 ;;
    esac
    shift
done
if [[ ! $port =~ ^[1-9][0-9]{0,4}$ ]] || ((port > 65535)); then
    fail "--port takes a number from 1 to 65535" 2
fi
[[ $dir == /* ]] || dir=$PWD/$dir
[[ $dir != *[\"\\\|\&$'\n']* ]] || fail 'choose a directory whose path has none of " \ | &' 2
for tool in openssl curl; do
    command -v $tool >/dev/null || fail "install $tool first"
done
if $softhsm && [[ ! -e $dir/softhsm/slot ]]; then
    command -v softhsm2-util >/dev/null || fail "install SoftHSM first (Debian: softhsm2)"
    [[ ! -e $dir/client.toml ]] || fail "$dir holds a KMS without SoftHSM: choose a new --dir"
fi
if (: <>"/dev/tcp/127.0.0.1/$port") 2>/dev/null; then
    fail "port $port is in use: stop what listens there, or choose another --port"
fi

program=$("$here/build.sh")
umask 077
mkdir -p "$dir/data"
cd "$dir"
url=https://127.0.0.1:$port

# certificate FILE COMMON_NAME OPTION...
certificate() {
    local log
    log=$(openssl req -x509 -config /dev/null "${new_key[@]}" -nodes -days 3650 \
        -keyout "$1.key" -out "$1.pem" -subj "/CN=$2" "${@:3}" 2>&1) || fail "$log"
}

if [[ ! -e client.pem ]]; then
    certificate ca "SKA KMS CA" -addext basicConstraints=critical,CA:TRUE \
        -addext keyUsage=critical,keyCertSign
    certificate server localhost -CA ca.pem -CAkey ca.key -addext extendedKeyUsage=serverAuth \
        -addext subjectAltName=IP:127.0.0.1,DNS:localhost
    # Cosmian takes the common name as the user.
    certificate owner ska-owner -CA ca.pem -CAkey ca.key -addext extendedKeyUsage=clientAuth
    certificate client ska -CA ca.pem -CAkey ca.key -addext extendedKeyUsage=clientAuth
fi

export SOFTHSM2_CONF=$dir/softhsm/softhsm2.conf
if $softhsm && [[ ! -e softhsm/slot ]]; then
    mkdir -p softhsm/tokens
    echo "directories.tokendir = $dir/softhsm/tokens" >"$SOFTHSM2_CONF"
    openssl rand -hex 16 >softhsm/pin
    # Without a terminal it takes PINs only as arguments. They open nothing but the token's files,
    # which no other user can read.
    made=$(softhsm2-util --init-token --free --label ska --pin "$(<softhsm/pin)" \
        --so-pin "$(openssl rand -hex 16)" 2>&1) || fail "$made"
    echo "${made##* }" >softhsm/slot
fi

{
    if [[ -e softhsm/slot ]]; then
        kek=hsm::$(<softhsm/slot)::ska-kek
        cat <<TOML
hsm_model = "softhsm2"
hsm_admin = ["ska-owner"]
hsm_slot = [$(<softhsm/slot)]
hsm_password = ["$(<softhsm/pin)"]
key_encryption_key = "$kek"

TOML
    fi
    sed -e "s|@DIR@|$dir|" -e "s|@PORT@|$port|" "$here/kms.toml"
} >kms.toml

# ask USER CURL_ARGUMENT...
ask() {
    curl --silent --fail --noproxy '*' --cacert ca.pem --cert "$1.pem" --key "$1.key" "${@:2}"
}

make_kek() {
    ask owner "$url/kmip/2_1" --header 'Content-Type: application/json' --data @- >/dev/null <<JSON
{"tag": "Create", "value": [
  {"tag": "ObjectType", "type": "Enumeration", "value": "SymmetricKey"},
  {"tag": "Attributes", "value": [
    {"tag": "CryptographicAlgorithm", "type": "Enumeration", "value": "AES"},
    {"tag": "CryptographicLength", "type": "Integer", "value": 256},
    {"tag": "ObjectType", "type": "Enumeration", "value": "SymmetricKey"},
    {"tag": "Sensitive", "type": "Boolean", "value": true},
    {"tag": "UniqueIdentifier", "type": "TextString", "value": "$kek"}]}]}
JSON
}

# client.toml first appears once the KMS can be used.
announce() {
    until ask client --max-time 5 "$url/version" >/dev/null; do
        kill -0 $$ 2>/dev/null || exit
        sleep 0.05
    done
    if [[ -e softhsm/slot && ! -e client.toml ]] && ! make_kek; then
        kill $$
        fail "Cosmian could not make its key in SoftHSM; its log is above"
    fi
    sed -e "s|~/.local/share/ska-kms/||" -e "s|^url = .*|url = \"$url\"|" \
        "$here/client.toml" >client.toml.new
    mv client.toml.new client.toml
    echo "Cosmian KMS is ready at $url. Give ska init: --kms $(printf %q "$dir")/client.toml"
}

announce &
exec "$program" -c "$dir/kms.toml"
