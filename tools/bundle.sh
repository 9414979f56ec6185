#!/usr/bin/env bash
# usage: tools/bundle.sh BUILD_FOLDER BUNDLE_FOLDER
# Packs whatever has been built into a relocatable folder, and that into BUNDLE_FOLDER.tar.gz.
# Needs patchelf and a python with pip on the path.
set -euo pipefail
shopt -s nullglob

(($# == 2)) || { sed -n 's/^# usage/usage/p' "$0" >&2 && exit 2; }
root=$(realpath "$(dirname "${BASH_SOURCE[0]}")/..")
build=$(realpath -e "$1")
bundle=$(realpath -m "$2")
strip=$(sed -n 's/^CMAKE_STRIP:FILEPATH=//p' "$build/CMakeCache.txt")

if [[ -e $bundle && ! -e $bundle/.attnd-bundle ]]; then
  echo "$bundle exists and is not a bundle; name a new folder" >&2
  exit 1
fi
rm -rf "$bundle"
mkdir -p "$bundle"/{bin,lib}
touch "$bundle/.attnd-bundle"

built=("$build"/bin/* "$build"/lib/*.so)
for file in "${built[@]}"; do
  copy=$bundle/${file#"$build"/}
  "$strip" -o "$copy" "$file"
  # An RPATH, unlike a RUNPATH, outranks LD_LIBRARY_PATH and serves the libraries' own needs too.
  patchelf --force-rpath --set-rpath "\$ORIGIN/../lib" "$copy"
done

# glibc and the GPU's driver must be the machine's own.
ldd "${built[@]}" | awk '$2 == "=>" && $1 !~ /^lib(c|m|dl|rt|pthread|resolv|util|cuda)\.so/' |
  awk '{ sub(/ \(0x[0-9a-f]*\)$/, "") } !seen[$1]++' |
  while read -r name _ path; do
    [[ -f $path ]] || { echo "cannot find $name" >&2 && exit 1; }
    cp "$path" "$bundle/lib/$name"
  done
# The others come stripped.
for file in "$bundle"/lib/lib{stdc++,gcc_s}.so.*; do "$strip" "$file"; done

rm -rf "$root/client/python/build"
python -m pip install --quiet --no-deps --no-compile --target "$bundle/python" "$root/client/python"
# It records where this clone lies.
rm "$bundle"/python/*.dist-info/direct_url.json

tar -C "$root" -c --exclude=__pycache__ --exclude=CMakeLists.txt --exclude='*.cc' --exclude='*.h' \
  --exclude='*.cu' bench client/examples demo docs pytest.ini tests | tar -C "$bundle" -x
install "$root/tools/bundle-run.sh" "$bundle/run"

tar -C "${bundle%/*}" -czf "$bundle.tar.gz" "${bundle##*/}"
du -sh "$bundle" "$bundle.tar.gz"
