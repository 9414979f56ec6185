#!/bin/sh
# The image's entry point. A context that was saved outside a volume would end with the container.
case " $* " in
*" --data "* | *" --data="* | *" --help "* | *" --version "*) ;;
*)
  if [ -n "${ATTND_DATA:-}" ]; then
    :
  elif mountpoint -q /data; then
    export ATTND_DATA=/data/contexts
  else
    export ATTND_DATA=none
    echo "attnd: saving contexts is off, as no volume is mounted at /data" >&2
  fi
  ;;
esac
exec attnd "$@"
