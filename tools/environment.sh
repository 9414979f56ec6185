# Creates and enters the environments that ./run works in. Needs $root, the repository.
# shellcheck shell=bash
: "${root:?}"

cache=$(realpath -m "${ATTND_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/attnd}")
export PIP_CACHE_DIR=${PIP_CACHE_DIR:-$cache/pip} PIP_ROOT_USER_ACTION=ignore

# Set-up writes to stderr, which leaves stdout to the server, the demo and the benchmark.
say() { echo "== $*" >&2; }

die() {
  echo "run: $*" >&2
  exit 1
}

digest() { sha256sum | cut -c1-12; }

# ensure FOLDER KEY COMMAND...: makes FOLDER anew with COMMAND, unless that has succeeded for KEY.
# So an interrupted set-up starts over, and of two at once the second waits for the first.
ensure() {
  local folder=$1 key=$2
  mkdir -p "${folder%/*}"
  (
    flock 9
    if [[ ! -f $folder/.made-for || $(<"$folder/.made-for") != "$key" ]]; then
      rm -rf "$folder"
      "${@:3}" >&2 9>&-
      echo "$key" >"$folder/.made-for"
    fi
  ) 9>"$folder.lock"
}

install_rattler() {
  local python=python3
  if ! python3 -m pip --version &>/dev/null; then
    python3 -m venv "$1/venv" || die "needs micromamba, mamba, conda, or python3 with pip or venv"
    python=$1/venv/bin/python
  fi
  "$python" -m pip install --quiet --target "$1" 'py-rattler==0.30.*'
}

# create_environment PREFIX SPEC...
create_environment() {
  say "Installing packages from conda-forge into $1"
  local tool
  if tool=$(type -P micromamba || type -P mamba || type -P conda); then
    CONDA_PKGS_DIRS=${CONDA_PKGS_DIRS:-$cache/packages} "$tool" create --yes --quiet \
      --override-channels --channel conda-forge --prefix "$@"
  else
    ensure "$cache/rattler" "$(python3 --version)" install_rattler "$cache/rattler"
    PYTHONPATH=$cache/rattler python3 "$root/tools/create_environment.py" "$cache/packages" "$@"
  fi
}

# create_toolchain PREFIX SPEC...
create_toolchain() {
  create_environment "$@"
  "$1/bin/python" -I "$root/tools/collect_licenses.py" "$1" keep
}

# use_environment [EXTRA...]: environment.yml with each tools/environment-EXTRA.yml. Sets $prefix,
# which is named for the packages, so that all clones that ask for the same ones share it.
use_environment() {
  [[ $(uname -sm) == "Linux x86_64" ]] ||
    die "the server needs x86-64 Linux, but this is $(uname -sm)"
  local extra files=("$root/environment.yml") specs key
  for extra; do files+=("$root/tools/environment-$extra.yml"); done
  mapfile -t specs < <(sed -sn '/^dependencies:/,$ s/^  - \([^ ]*\).*/\1/p' "${files[@]}")
  key=$(echo "${specs[*]}" | digest)
  prefix=$cache/environments/$key
  ensure "$prefix" "$key" create_toolchain "$prefix" "${specs[@]}"

  # Flags and paths that were meant for another toolchain would only do harm.
  unset CFLAGS CXXFLAGS CPPFLAGS LDFLAGS CUDAFLAGS NVCC_PREPEND_FLAGS PYTHONHOME PYTHONPATH
  export PATH=$prefix/bin:$PATH CMAKE_PREFIX_PATH=$prefix PYTHONNOUSERSITE=1
  export CC=$prefix/bin/x86_64-conda-linux-gnu-gcc CXX=$prefix/bin/x86_64-conda-linux-gnu-g++
  export CUDACXX=$prefix/bin/nvcc CUDAHOSTCXX=$CXX
  [[ " $* " != *" dev "* ]] || use_nanobind
}

# For the benchmark's module. It is only sources, so one copy serves every toolchain.
use_nanobind() {
  local spec='nanobind==3.1.*' folder
  folder=$cache/environments/nanobind-$(echo "$spec" | digest)
  ensure "$folder" "$spec" "$prefix/bin/python" -m pip install --quiet --target "$folder" "$spec"
  export nanobind_ROOT=$folder/nanobind/cmake
}

# pip_install VENV ARGUMENT...
pip_install() {
  "$prefix/bin/python" -m pip --python "$1" install --quiet --no-compile "${@:2}"
}

create_client_venv() {
  say "Installing the Python client into $1"
  "$prefix/bin/python" -m venv --without-pip --system-site-packages "$1"
  # setuptools would package modules that linger here after their source is gone.
  rm -rf "$root/client/python/build"
  pip_install "$@" "$root/client/python"
}

# use_client [REQUIREMENTS_FILE]: puts on the path a Python with this clone's client. It lies in the
# clone, and is made again when the client or the wire contract changes.
use_client() {
  local venv=$root/build/venv-${prefix##*/} key
  key=$(find "$root/proto" "$root/client/python"/{src,setup.py,pyproject.toml} "$@" -type f \
    ! -name '*_pb2.py*' ! -name '*.pyc' ! -path '*.egg-info/*' -exec sha256sum {} + | sort | digest)
  ensure "$venv" "$prefix $key" create_client_venv "$venv" "${@/#/--requirement=}"
  export PATH=$venv/bin:$PATH
}

# use_package SPEC...: a conda package in an environment of its own, so that its dependencies do not
# constrain the toolchain's. Sets $package.
use_package() {
  package=$cache/environments/${1%%=*}-$(echo "$*" | digest)
  ensure "$package" "$*" create_environment "$package" "$@"
}

install_release_client() {
  mkdir -p "$1/source"
  git -C "$root" archive "$2" client/python proto | tar -C "$1/source" -x
  "$prefix/bin/python" -m pip install --quiet --no-deps --target "$1/site" "$1/source/client/python"
}

# The Python client and the protos of release 0.1.0, if this clone has its commit.
use_release() {
  local commit=e75c140 folder=$cache/release-0.1.0
  git -C "$root" cat-file -e "$commit^{commit}" 2>/dev/null || return 0
  ensure "$folder" "$commit" install_release_client "$folder" "$commit"
  export ATTND_RELEASE_CLIENT=$folder/site ATTND_RELEASE_PROTOS=$folder/source/proto
}

gpu_packages=(numpy torch 'fa3_fwd==0.0.3' 'flash-attn-4[cu13]==4.0.0b36' 'sgl_flash_mla==1.0.*'
  'flashinfer-python==0.7.*' 'fla-core==0.6.*')

create_torch_venv() {
  say "Installing PyTorch for CUDA and the benchmark's peers into $1"
  "$prefix/bin/python" -m venv --without-pip "$1"
  pip_install "$1" "${gpu_packages[@]}"
}

# The environment's own PyTorch has no CUDA, and so none of the benchmark's peers.
use_gpu_torch() {
  ensure "$prefix-torch" "$prefix ${gpu_packages[*]}" create_torch_venv "$prefix-torch"
  export PATH=$prefix-torch/bin:$PATH
  # FlashInfer compiles with our toolkit, which keeps the driver's stub elsewhere and lacks cuRAND.
  local wheel_headers=("$prefix-torch"/lib/python3.*/site-packages/nvidia/cu13/include)
  export FLASHINFER_EXTRA_CUDAFLAGS=-Xcompiler=-idirafter,${wheel_headers[0]}
  export FLASHINFER_EXTRA_LDFLAGS=-L$prefix/targets/x86_64-linux/lib/stubs
}
