# The stage of ./run test that installs the packages, calls them with outside tools, and checks
# deploy/ and the Dockerfile.
# Needs tools/package.sh and tools/test.sh.
# shellcheck shell=bash
: "${root:?}" "${cache:?}"

stages+=(deploy)

create_deploy_tools() {
  create_environment "$@"
  "${prefix:?}/bin/python" -m venv --without-pip "$1/venv"
  pip_install "$1/venv" --requirement "$root/tools/requirements-deploy.txt"
}

# Kept apart, so that their dependencies do not bind the toolchain's.
use_deploy_tools() {
  local specs=(docker-compose=5 grpcurl=1 kustomize=5) key folder
  key=$(echo "${prefix:?} ${specs[*]}" | cat - "$root/tools/requirements-deploy.txt" | digest)
  folder=$cache/environments/deploy-$key
  ensure "$folder" "$key" create_deploy_tools "$folder" "${specs[@]}"
  export PATH=$folder/venv/bin:$folder/bin:$PATH
}

# NVIDIA builds it for glibc 2.38 and later, so it gets a C library of its own.
create_perf_analyzer() {
  local libc=$1/x86_64-conda-linux-gnu/sysroot/lib64
  create_environment "$1" sysroot_linux-64=2.39
  "${prefix:?}/bin/python" -m pip install --quiet --no-deps --target "$1/wheel" \
    --platform manylinux_2_38_x86_64 "$2"
  mkdir -p "$1/bin"
  printf '#!/usr/bin/env bash\nexec %q --library-path %q %q "$@"\n' "$libc/ld-linux-x86-64.so.2" \
    "$libc:$prefix/lib" "$1/wheel/perf_analyzer/bin/perf_analyzer" >"$1/bin/perf_analyzer"
  chmod +x "$1/bin/perf_analyzer"
}

use_perf_analyzer() {
  local spec='perf-analyzer==2.60.*' folder=$cache/environments/perf-analyzer
  ensure "$folder" "${prefix:?} $spec" create_perf_analyzer "$folder" "$spec"
  export PATH=$folder/bin:$PATH
}

# Unpacks the system's own package, without root. Since Debian 13, promtool has one to itself.
unpack_prometheus() {
  local package apt=(apt-get -qq -o "Dir::State::Lists=$1/apt" -o "Dir::Cache=$1/apt"
    -o "APT::Sandbox::User=$(id -un)")
  type -P apt-get >/dev/null || die "needs promtool and prometheus on the path, or apt-get"
  say "Unpacking Prometheus into $1"
  mkdir -p "$1/apt/partial"
  "${apt[@]}" update
  (cd "$1/apt" && "${apt[@]}" download '?exact-name(prometheus) | ?exact-name(promtool)')
  for package in "$1"/apt/*.deb; do dpkg-deb --extract "$package" "$1"; done
  rm -r "$1/apt"
}

# conda-forge's Prometheus has no promtool.
use_prometheus() {
  type -P promtool prometheus >/dev/null && return
  ensure "$cache/prometheus" "$(digest </etc/os-release)" unpack_prometheus "$cache/prometheus"
  export PATH=$cache/prometheus/usr/bin:$PATH
}

stage_deploy() {
  build_with_tests attnd attnd-load
  package_server "${build:?}/packages"
  package_server_wheel "$build/packages"
  package_wheel "$build/packages"
  use_deploy_tools
  use_perf_analyzer
  use_prometheus
  use_package buf=1 docker-cli=29 jq=1
  export PATH=${package:?}/bin:$PATH
  use_release
  ATTND_BUILD=$build run_pytest tests/deploy
}
