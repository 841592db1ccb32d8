#!/bin/sh
# Installs gpupool for this user, through uv, and then runs it with any arguments: sh install.sh up
# docs/install.md lists its variables. install.ps1 is the same for Windows, and gpupool/cli/installer.py does the rest.
set -eu

fail() {
  printf 'error: %s\n' "$1" >&2
  exit 1
}

has() { command -v "$1" >/dev/null 2>&1; }

# Sets `source` to the package that the server in the arguments hands out, if they hold an invite.
fetch_package() {
  server='' token='' last=''
  for word in "$@"; do
    case $last in
      --server) server=${word%/} ;;
      --join) token=$word ;;
    esac
    last=$word
  done
  [ -n "$server" ] && [ -n "$token" ] || return 0
  set -- --silent --show-error --remote-name --remote-header-name -H "X-API-Key: ${token%%.*}"
  case $token in
    *.*) set -- "$@" --insecure --pinnedpubkey "sha256//$(printf %s "${token#*.}" | tr _- /+)=" ;;
  esac
  (cd "$work" && curl "$@" "$server/api/v1/package") ||
    fail "Cannot download gpupool from $server. Check the address, and run the line again."
  for source in "$work"/gpupool-*.whl; do
    [ -f "$source" ] && return 0
  done
  reason=$(sed -n 's/.*"message": *"\([^"]*\)".*/\1/p' "$work"/package 2>/dev/null || true)
  fail "${reason:-$server gave no package. Check that it is a gpupool server, and that it runs.}"
}

# Sets `uv`. Its own installer comes first. pip is for where only a mirror of packages can be reached.
find_uv() {
  uv=$(PATH="$PATH:$HOME/.local/bin" command -v uv) && return 0
  echo 'Fetching uv ...' >&2
  uv=$work/uv/bin/uv
  if curl -fsSL --connect-timeout 15 -o "$work/get-uv.sh" https://astral.sh/uv/install.sh; then
    UV_UNMANAGED_INSTALL=$work/uv/bin sh "$work/get-uv.sh" >/dev/null || true
  fi
  if [ ! -x "$uv" ] && has python3; then
    python3 -m pip install --quiet --only-binary :all: --target "$work/uv" \
      ${UV_DEFAULT_INDEX:+--index-url "$UV_DEFAULT_INDEX"} uv >&2 || true
  fi
  [ -x "$uv" ] || fail 'Cannot fetch uv. Install it (https://docs.astral.sh/uv/), and run this again.'
}

main() {
  work=$(mktemp -d)
  trap 'rm -rf "$work"' EXIT
  trap 'exit 130' INT TERM
  source=${GPUPOOL_SOURCE:-}
  [ -n "$source" ] || fetch_package "$@"
  if [ -z "$source" ] && [ -f "$0" ] && [ -d "$(dirname "$0")/src/gpupool" ]; then
    source=$(CDPATH='' cd "$(dirname "$0")" && pwd)
  fi
  [ -n "$source" ] || fail 'Run this from a clone of gpupool, or set GPUPOOL_SOURCE to its wheel or git+URL.'
  find_uv

  "$uv" venv --quiet --no-project --python "${UV_PYTHON:->=3.11,<3.14}" "$work/stage" ||
    fail 'uv found no Python, and could not download one. Install Python 3.11 to 3.13, and run this again.'
  "$uv" pip install --quiet --no-deps --reinstall --python "$work/stage" "$source" ||
    fail "Cannot install gpupool from $source."
  "$work/stage/bin/python" -I -m gpupool.cli.installer "$uv" "$source" "$work/program"

  program=$(cat "$work/program")
  rm -rf "$work"
  [ $# -eq 0 ] || exec "$program" "$@"
}

# Last, so that a download that was cut short runs nothing.
main "$@"
