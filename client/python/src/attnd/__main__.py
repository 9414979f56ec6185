"""python -m attnd: shows a server and its saved contexts, and deletes contexts."""

import argparse
import dataclasses
import io
import json
import signal
import sys
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import partial

import attnd
from attnd import _terminal
from attnd._caches import _contexts
from attnd._operations import _reports
from attnd._terminal import escaped, size
from attnd._transport._waiting import Waiter

_METADATA_BYTES_SHOWN = 40


def _info(client: attnd.Client, options: argparse.Namespace) -> int:
    info = client.info()
    if options.json:
        print(json.dumps(dataclasses.asdict(info), indent=2))
        return 0
    tiers = info.tiers
    rows = [("server", f"attnd {info.version} at {client.address}")]
    for device in info.devices:
        used = f"{size(device.cache_bytes_used)} of {size(device.cache_bytes)}"
        rows.append((device.name, f"{used} in {device.caches} caches; {device.description}"))
    rows += [
        (
            "spill memory",
            f"{size(tiers.spill_memory_bytes_used)} of {size(tiers.spill_memory_bytes)}",
        ),
        ("spill disk", f"{size(tiers.spill_disk_bytes_used)} of {size(tiers.spill_disk_bytes)}"),
        ("saved contexts", _saved(client, info.limits)),
    ]
    print(_terminal.table([[escaped(cell) for cell in row] for row in rows]))
    return 0


def _saved(client: attnd.Client, limits: attnd.Limits) -> str:
    if not limits.contexts_per_caller:
        return "off: the server needs --data, and beyond loopback tokens or --public-contexts"
    page = client._run(partial(_contexts.list_page, client._connections.own, ""), None)
    return f"{page.count} of {limits.contexts_per_caller}, which take {size(page.saved_bytes)}"


def _list(client: attnd.Client, options: argparse.Namespace) -> int:
    found: list[attnd.ContextInfo] = []

    async def collect(waiter: Waiter) -> None:
        async for page in _contexts.pages(client._connections.own, waiter):
            found.extend(map(_reports.context_info, page.contexts))
            bar.show(len(found), page.count)

    with _terminal.ProgressBar("listing") as bar:
        client._run(collect, None)
    if options.json:
        fields = [dataclasses.asdict(each) | {"metadata": each.metadata.hex()} for each in found]
        print(json.dumps(fields, indent=2))
    else:
        header = ["NAME", "MODEL", "TOKENS", "SIZE", "SAVED (UTC)", "METADATA"]
        print(_terminal.table([header, *map(_row, found)]))
    return 0


def _row(context: attnd.ContextInfo) -> list[str]:
    metadata = context.metadata[:_METADATA_BYTES_SHOWN].replace(b"\\", b"\\\\")
    return [
        escaped(context.name),
        escaped(context.model),
        str(context.length),
        size(context.bytes),
        f"{datetime.fromtimestamp(context.saved_at, UTC):%Y-%m-%d %H:%M:%S}",
        _terminal.printable(metadata.decode(errors="backslashreplace"))
        + "..." * (len(context.metadata) > _METADATA_BYTES_SHOWN),
    ]


def _remove(client: attnd.Client, options: argparse.Namespace) -> int:
    names = [_terminal.unescaped(name) if options.escaped else name for name in options.names]
    status = 0
    with _terminal.ProgressBar("deleting") as bar:
        for done, name in enumerate(names):
            bar.show(done, len(names))
            try:
                client.delete(name)
            except (attnd.NotFound, attnd.InvalidArgument) as failure:
                bar.clear()
                status = _fail(failure)
    return status


def _fail(failure: Exception) -> int:
    print(f"attnd: {_terminal.printable(str(failure))}", file=sys.stderr)
    return 1


def _parser() -> argparse.ArgumentParser:
    shared = argparse.ArgumentParser(add_help=False)
    shared.add_argument("--address", help="default: $ATTND_ADDRESS, or else 127.0.0.1:50051")
    shared.add_argument("--token-file", metavar="FILE", help="holds the owner's bearer token")
    shared.add_argument("--timeout", type=float, metavar="SECONDS", help="default: no limit")
    parser = argparse.ArgumentParser(
        prog="python -m attnd",
        description="Shows an attnd server and its saved contexts, and deletes contexts.",
        epilog="TLS and tokens also come from $ATTND_CLIENT_*, as for attnd.Client.",
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, run, purpose in (
        ("info", _info, "show the server's devices and how full each tier is"),
        ("ls", _list, "list the token's saved contexts"),
        ("rm", _remove, "delete saved contexts, for good"),
    ):
        command = commands.add_parser(name, parents=[shared], help=purpose, description=purpose)
        command.set_defaults(run=run)
        if run is _remove:
            command.add_argument("names", nargs="+", metavar="NAME")
            command.add_argument(
                "--escaped", action="store_true", help="names are as ls shows them"
            )
        else:
            command.add_argument("--json", action="store_true", help="print every field, as JSON")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        with attnd.Client(
            options.address, token_file=options.token_file, timeout=options.timeout
        ) as client:
            return int(options.run(client, options))
    except (attnd.Error, UnicodeError) as failure:
        return _fail(failure)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


if __name__ == "__main__":
    # As in `ls | head`. gRPC's own writes raise no SIGPIPE.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    sys.exit(main())
