# Makes the packages that users install. Needs tools/environment.sh and tools/build.sh.
# shellcheck shell=bash
: "${root:?}" "${cache:?}"

# package_server FOLDER: from $build, in which attnd and attnd-load are built. Needs patchelf.
package_server() {
  say "Packing the server into $1"
  rm -f "$1"/attnd-*.tar.gz
  cpack --config "${build:?}/CPackConfig.cmake" -B "$1" >&2
  rm -r "$1/_CPack_Packages"
}

# package_server_wheel FOLDER: from the archive there.
package_server_wheel() {
  say "Making the server's wheel in $1"
  rm -f "$1"/attnd_server-*.whl
  "${prefix:?}/bin/python" "$root/tools/make_server_wheel.py" "$1"/attnd-*.tar.gz "$1" >&2
}

# package_wheel FOLDER
package_wheel() {
  say "Building the Python wheel into $1"
  # setuptools would package modules that linger in its build folder after their source is gone.
  rm -rf "$root/client/python/build" "$1"/attnd-*.whl
  "${prefix:?}/bin/python" -m pip wheel --quiet --no-deps --wheel-dir "$1" "$root/client/python"
}
